# SPDX-License-Identifier: MIT
"""The examples run on a GPU where there is one, and otherwise on the CPU."""

import re

import pytest
from support import ROOT, python

EXAMPLES = ROOT / "tools/examples/python"


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_training_loop():
    first, *_, last = losses(python(EXAMPLES / "train.py"))
    assert last < first / 2


def test_two_ranks():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    first, *_, last = losses(python(*launcher, *local, EXAMPLES / "train_distributed.py"))
    assert last < first / 2


def snippets():
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("Documentation/*.md"))]:
        for index, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())):
            yield pytest.param(code, id=f"{page.name}-{index}")


@pytest.mark.parametrize("code", list(snippets()))
def test_code_in_the_documentation(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert python("-c", code + "print('finished')").endswith("finished\n")

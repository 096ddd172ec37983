# SPDX-License-Identifier: MIT
"""The examples run on a GPU where there is one, and otherwise on the CPU."""

import os
import re

import pytest
from support import ROOT, code_blocks, file_name, python

EXAMPLES = ROOT / "tools/examples/python"


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_training_loop():
    first, *_, last = losses(python(EXAMPLES / "train.py"))
    assert last < first / 2


def on_two_ranks(example, *arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(*launcher, *local, EXAMPLES / example, *arguments)


def test_two_ranks():
    first, *_, last = losses(on_two_ranks("train_distributed.py"))
    assert last < first / 2


def test_kv_cache_is_found_after_a_crash(region_dir):
    with pytest.raises(AssertionError, match="SIGKILL"):
        on_two_ranks("kv_cache.py", "--crash")
    output = on_two_ranks("kv_cache.py")
    assert "computed" not in output
    assert output.count("found 16 blocks, 0 wrong") == 2
    assert os.listdir(region_dir) == []


def snippets():
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("Documentation/*.md"))]:
        for index, code in enumerate(code_blocks(page.read_text(), "python")):
            if not file_name(code):  # test_recipes.py runs the others
                yield pytest.param(code, id=f"{page.name}-{index}")


@pytest.mark.parametrize("code", list(snippets()))
def test_code_in_the_documentation(code, tmp_path, monkeypatch, region_dir):
    monkeypatch.chdir(tmp_path)
    assert python("-c", code + "print('finished')").endswith("finished\n")

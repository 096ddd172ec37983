# SPDX-License-Identifier: MIT
"""Whole jobs give the same output under `pinned run` as without."""

import importlib.util
import sys

import pytest
from jobs import PINNED, counted, run, same_with_and_without

GENERATION = """if True:
    import torch, transformers
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=8
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for weight in model.parameters():
        weight.data = weight.data.pin_memory()
    model.to("cuda", non_blocking=True)
    prompt = torch.arange(1, 65).view(4, 16).cuda()
    print(model.generate(prompt, max_new_tokens=24, do_sample=False, pad_token_id=0).tolist())
"""

# Pinned input and output make the run depend on our memory with any provider.
INFERENCE = """if True:
    import hashlib, cupyx, numpy, onnx.parser, onnxruntime
    model = onnx.parser.parse_model('''<ir_version: 9, opset_import: ["" : 19]>
        net (float[16384, 512] x, float[512, 512] w) => (float[16384, 512] y)
        { h = MatMul(x, w) y = Relu(h) }''')
    offered = onnxruntime.get_available_providers()
    providers = [name for name in offered if name.startswith(("CUDA", "CPU"))]
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=providers)
    x, y = (cupyx.empty_pinned((16384, 512), "float32") for _ in range(2))
    x[:] = numpy.random.default_rng(0).integers(-8, 8, x.shape)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_cpu_input("w", x[:512])
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert (y[:64] == numpy.maximum(x[:64] @ x[:512], 0)).all()
    print(session.get_providers(), hashlib.sha256(y).hexdigest())
"""

LOADING = """if True:
    import sys, torch
    samples = torch.arange(64 << 16, dtype=torch.float32).view(64, -1)
    batches = iter(torch.utils.data.DataLoader(samples, 8, num_workers=2, pin_memory=True))
    print([int(batch.cuda(non_blocking=True).double().sum()) for batch in batches])
    print(hasattr(batches, "_pinned_server"), file=sys.stderr)
"""


def needs(*names):
    missing = [name for name in names if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


@needs("transformers")
def test_a_transformers_generation():
    assert counted(same_with_and_without(sys.executable, "-c", GENERATION), "served")


@needs("onnxruntime", "onnx", "cupy")
def test_onnx_runtime():
    assert counted(same_with_and_without(sys.executable, "-c", INFERENCE), "served")


def test_the_torch_option_switches_a_plain_training_script():
    ours = run(PINNED, "run", "--torch", sys.executable, "-c", LOADING)
    assert ours.stdout == run(sys.executable, "-c", LOADING).stdout
    assert ours.stderr == "True\n"

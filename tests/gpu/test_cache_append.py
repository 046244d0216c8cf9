"""The QKV launch fills a static KV cache."""

import copy
import subprocess
import sys

import pytest
import torch

from tests.cache_models import PUTS, assert_steps_agree, model_and_inputs


@pytest.mark.parametrize(
    ("name", "batch", "tokens", "arguments"),
    [
        ("counter", 1, 1, {"mode": "reduce-overhead"}),
        ("counter", 1, 3, {"dynamic": True}),
        ("positions", 8, 4, {"mode": "reduce-overhead"}),
        ("positions first", 3, 1, {}),
    ],
)
def test_no_other_kernel_writes_the_cache(name, batch, tokens, arguments, setting):
    setting("FORCE", 1)
    setting("EFFORT", "none")
    model, inputs = model_and_inputs(PUTS[name], batch, tokens, "cuda", width=256, head=64)
    compiled = torch.compile(model, backend="cutlass", **arguments)
    assert_steps_agree(model, compiled, copy.deepcopy(model), inputs, steps=3)
    with torch.no_grad(), torch.profiler.profile() as profile:
        compiled(*inputs)
        torch.cuda.synchronize()
    kernels = [x.name for x in profile.events() if x.device_type.name == "CUDA"]
    assert sum(x.startswith("cutlass_") for x in kernels) == 1
    assert not any("index_" in x for x in kernels), kernels


@pytest.mark.parametrize("batch", [1, 4])
def test_a_full_cache_is_an_error_as_in_eager(batch, setting):
    setting("FORCE", 1)
    setting("EFFORT", "none")
    code = f"""
import torch
from tests.cache_models import CAPACITY, PUTS, model_and_inputs
model, inputs = model_and_inputs(PUTS["counter"], {batch}, 1, "cuda", width=256, head=64)
model.length.fill_(CAPACITY)
with torch.no_grad():
    torch.compile(model, backend="cutlass")(*inputs)
torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and "the KV cache has no such position" in done.stdout + done.stderr

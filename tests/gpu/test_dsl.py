"""What only the DSL family does. `test_kernel.py` checks its results."""

import subprocess
import sys

import torch
import torch.nn.functional as F

import cutlass_templates as ct
from tests.gpu.helpers import assert_exact, exact, ints, our_launches


def test_it_serves_torch_compile_where_there_is_no_nvcc(setting, cache_dir):
    for name, value in {"NVCC": "/no/nvcc", "FORCE": 1, "CACHE_DIR": cache_dir}.items():
        setting(name, value)
    x, weight, bias = ints(512, 256), ints(384, 256), ints(384)
    model = torch.compile(lambda x: torch.relu(F.linear(x, weight, bias)), backend="cutlass")
    assert_exact(model(x), torch.relu(exact(x, weight.T) + bias))
    assert our_launches(lambda: model(x)) == 1
    assert {x.name for x in cache_dir.glob("binaries/*/*/kernel.[pc][yu]")} == {"kernel.py"}


def test_a_warm_cache_serves_it_with_no_import_of_the_dsl(setting, cache_dir):
    for name, value in {"FAMILY": "dsl", "CACHE_DIR": cache_dir}.items():
        setting(name, value)
    ct.gemm(ints(200, 136), ints(136, 264))
    setting("FROZEN", 1)
    code = """
import sys, torch, cutlass_templates as ct
a, b = (torch.ones(x, device="cuda", dtype=torch.bfloat16) for x in ((200, 136), (136, 264)))
assert (ct.gemm(a, b) == 136).all() and "cutlass" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

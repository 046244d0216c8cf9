"""The parts of `ct.compare` that need no GPU: its steps, its reference and its errors."""

import copy
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cutlass_templates as ct
from cutlass_templates.bench.profile import kind_of
from cutlass_templates.comparison.accuracy import worst_error
from cutlass_templates.comparison.subject import Subject
from cutlass_templates.comparison.summary import Comparison, Run


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.calls, self.table = 0, None

    def forward(self, x, cache):
        self.calls += 1
        if self.table is None:
            self.table = torch.ones(8, dtype=x.dtype)
        cache["seen"].add_(1)
        cache["log"].append(x)
        return F.dropout(self.norm(self.linear(x)) * self.table, 0.5, self.training)


def stateful():
    cache = {"seen": torch.zeros((), dtype=torch.int64), "log": []}
    return Stateful().bfloat16(), torch.randn(4, 8).bfloat16(), cache


@pytest.mark.parametrize(
    "wrapped",
    [lambda m: m, lambda m: m.forward, lambda m: lambda *x: m(*x), lambda m: partial(m)],
    ids=["module", "method", "closure", "partial"],
)
def test_steps_leave_the_model_its_arguments_and_the_random_state(wrapped):
    model, x, cache = stateful()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    subject = Subject(wrapped(model), (x, cache), {})
    results = []
    for step in (subject.precise, subject.step(), subject.step()):
        with subject.from_the_start():
            results.append(step())
    torch.testing.assert_close(results[1], results[2], rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.calls, model.table, cache["seen"], cache["log"]) == (0, None, 0, [])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [each.grad for each in model.parameters()] == [None] * 4
    assert (subject.is_random, subject.is_training, len(results[0].gradients)) == (True, True, 4)


def test_a_step_trains_only_in_training_mode_with_gradients_on():
    model, *arguments = stateful()
    with torch.no_grad():
        assert not Subject(model, arguments, {}).is_training
    subject = Subject(model.eval(), arguments, {})
    assert (subject.is_training, subject.is_random, subject.step()().gradients) == (
        False,
        False,
        [],
    )


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@pytest.mark.parametrize(
    ("dtype", "wide"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)]
)
def test_the_reference_is_wide_through_casts_checkpoints_and_functions(dtype, wide):
    def loss(x, w, bias, narrow):
        y = checkpoint(lambda x: (x @ w).to(narrow).tanh(), x, use_reentrant=False)
        return {"logits": y, "loss": (y + Doubled.apply(bias) + torch.ones(8)).square().sum()}

    x, w, bias = (torch.randn(shape).to(dtype) for shape in ((4, 8), (8, 8), (8,)))
    subject = Subject(loss, (x, w.requires_grad_(), bias.requires_grad_()), {"narrow": dtype})
    true = [each.detach().double().requires_grad_() for each in (x, w, bias)]
    expected = loss(*true, torch.float64)
    found, eps = subject.precise(), torch.finfo(wide).eps
    assert found.outputs[0].dtype == wide
    assert worst_error(found.outputs, list(expected.values()), pooled=False) < 20 * eps
    gradients = torch.autograd.grad(expected["loss"], true[1:])
    assert worst_error(found.gradients[:1], gradients[:1], pooled=True) < 20 * eps
    assert worst_error(found.gradients, gradients, pooled=True) < torch.finfo(dtype).eps
    assert worst_error(subject.step()().outputs, found.outputs, pooled=False) > 100 * eps


def test_autocast_is_off_in_the_reference_only():
    model, x = nn.Linear(64, 64), torch.randn(4, 64)
    with torch.autocast("cpu", torch.bfloat16):
        subject = Subject(model, (x * torch.ones((), requires_grad=True),), {})
        precise, found = subject.precise(), subject.step()()
    assert torch.equal(precise.outputs[0], model(x))
    assert 1e-4 < worst_error(found.gradients, precise.gradients, pooled=True) < 1e-2


def test_errors():
    true = torch.tensor([3.0, 4.0, -math.inf, math.nan])
    assert worst_error([true + torch.tensor([0.5, 0, 0, 0])], [true], pooled=False) == 0.1
    assert worst_error([true.flip(0)], [true], pooled=False) == math.inf
    assert worst_error([true[:2]], [true], pooled=False) == math.inf
    assert worst_error([None], [true[:2]], pooled=True) == 1
    noise = [torch.full((9,), 1e-6), torch.ones(9)], [torch.full((9,), 1e-12), torch.ones(9)]
    assert worst_error(*noise, pooled=True) < 1e-3 < 1e5 < worst_error(*noise, pooled=False)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("cutlass_0123abcd", "our kernels"),
        ("cutlass_0123abcd_finish", "our kernels"),
        ("nvjet_sm90_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "other GEMMs"),
        ("void cutlass::Kernel2<cutlass_80_wmma_tensorop_bf16_s161616gemm>", "other GEMMs"),
        ("triton_tem_fused_addmm_gelu_3", "other GEMMs"),
        ("triton_red_fused_mm_t_7", "other GEMMs"),
        ("triton_per_fused_bmm_cos_mean_pow_4", "the rest"),
        ("fmha_cutlassF_bf16_aligned_64x128_rf_sm80", "attention"),
        ("triton_tem_fused_flex_attention_0", "attention"),
        ("triton_poi_fused__scaled_dot_product_flash_attention_clone_2", "the rest"),
        ("Memset (Device)", "the rest"),
    ],
)
def test_kinds_of_kernel(kernel, kind):
    assert kind_of(kernel, has_gemvs=True) == kind


def test_a_norm_that_adds_a_gemms_bias_is_no_gemm():
    assert kind_of("triton_per_fused_addmm_native_layer_norm_1", has_gemvs=False) == "the rest"


def test_the_baseline_is_the_faster_of_the_two():
    times = {"eager": 400.0, "torch.compile": 200.0, "max-autotune": 250.0, "cutlass": 160.0}
    rest = {"peak_bytes": 2 * 10**6, "first_call_s": 1.0, "error": 0.004, "gradient_error": None}
    result = Comparison(
        device="a GPU",
        is_training=False,
        runs={name: Run(time_us=us, **rest) for name, us in times.items()},
        breakdown_us={"our kernels": 120.0, "the rest": 40.0},
        report=ct.report(),
        notes=(),
    )
    assert (result.baseline, result.speedup) == ("torch.compile", 1.25)
    assert str(result).splitlines()[5].split() == [
        "cutlass",
        "160.0",
        "1.25x",
        "2",
        "1.0",
        "4.0e-03",
    ]
    assert "our kernels 75%, the rest 25%" in str(result)


def test_bad_input(monkeypatch):
    with pytest.raises(ct.InvalidInputError, match="must be callable, and is a str"):
        ct.compare("gpt2")
    monkeypatch.setattr("cutlass_templates.runtime.driver.has_gpu", lambda: False)
    with pytest.raises(ct.DeviceError, match="no CUDA GPU"):
        ct.compare(torch.relu, torch.ones(2))
    monkeypatch.setattr("cutlass_templates.runtime.driver.has_gpu", lambda: True)
    with pytest.raises(ct.InvalidInputError, match="runs on cpu"):
        ct.compare(torch.relu, torch.ones(2))
    with pytest.raises(ct.InvalidInputError, match="returns no tensor"):
        ct.compare(lambda: 3)
    with pytest.raises(ct.InvalidInputError, match="cannot make them"):
        ct.compare(lambda each: torch.ones(2), (x for x in ()))


#: A device written in Python has an autograd thread, as a GPU has and the CPU has not.
#: On one core, the caller often wakes before that thread has finished.
LATE_GRADIENTS = """
import os, threading, weakref
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from cutlass_templates.comparison.memory import wait_for_autograd

_setup_privateuseone_for_python_backend("other")

def new(*_, **__):
    return torch._C._acc.create_empty_tensor((0,), torch.float32)

for name in ("empty.memory_format", "clone"):
    torch.library.impl(f"aten::{name}", "privateuseone", new)

class Step(torch.autograd.Function):
    forward = staticmethod(new)

    @staticmethod
    def backward(*_):
        assert threading.current_thread() is not threading.main_thread()
        return new()

for _ in range(3000):
    x = new().requires_grad_()
    gradient = weakref.ref(torch.autograd.grad(Step.apply(x), x, new())[0])
    wait_for_autograd(x.device)
    assert gradient() is None
os._exit(0)  # torch aborts if that thread is still at work while Python shuts down
"""


def test_no_gradient_outlives_the_wait_for_autograd():
    subprocess.run([sys.executable, "-c", LATE_GRADIENTS], check=True, timeout=120)

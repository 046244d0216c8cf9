"""The differential test with torch for each launch, which leaves binding, planning and copying."""

import itertools
import re
from functools import partial

import pytest
import torch

from cutlass_templates.runtime.packing import tma_view
from cutlass_templates.runtime.program import Plan
from cutlass_templates.spec.launch import TensorMapArg
from tests import collective_cases
from tests.drawn import calls, direct, kernels, quantized
from tests.host.stand_in import StandIn, ints

CPU = torch.device("cpu")
SAMPLE = r"cute-.*-multicast|gemv-(normed.*|cached)-1|quantized-(tiled|nibbles|siblings)-short"
FORMS = [x for x in kernels.NAMES if re.fullmatch(SAMPLE, x)]


def faults_of(callers, count=32):
    kind = quantized.QuantizedCall if callers[0].request.problem._quantized else calls.Call
    return calls.check(callers, count, partial(kind, seed=0, device=CPU, largest=160))


def require_what_a_kernel_needs(plan, values):
    """torch would get these launches right, and a kernel would not."""
    maps = {x.source: x for x in plan._program.launch.args if isinstance(x, TensorMapArg)}
    tensors = [pair for pair in zip(plan._slots, values, strict=True) if torch.is_tensor(pair[1])]
    homes = [value.untyped_storage().data_ptr() for _, value in tensors]
    for ((member, argument), value), home in zip(tensors, homes, strict=True):
        assert value.numel() or (argument.field, plan._bindings[0].sizes.get("tokens")) == ("a", 0)
        assert argument.role != "output" or homes.count(home) == 1
        if arg := maps.get(argument.field):
            assert value.data_ptr() % 16 == 0
            assert tma_view(arg, plan._bindings[member]).tma_strides_bytes(value.itemsize)


@pytest.fixture
def around_each_launch(gpu, monkeypatch):
    launch = Plan._launch
    return lambda wrap: monkeypatch.setattr(Plan, "_launch", lambda *x: wrap(launch, *x))


@pytest.mark.parametrize("form", FORMS)
def test_drawn_calls_match_fp64(form, around_each_launch):
    def checked(launch, plan, values, *appends):
        require_what_a_kernel_needs(plan, values)
        launch(plan, values, *appends)

    around_each_launch(checked)
    assert not faults_of(kernels.callers(form, 0)[:1])


@pytest.mark.parametrize("name", ["fp64_sm80", "sm80_2_bytes_gated", "sparse_fused"])
def test_drawn_calls_of_collective_kernels_match_fp64(name, gpu):
    assert not faults_of([collective_cases.CASES[name].on_hopper()])


def test_drawn_broadcasts_of_gemm_match_fp64(monkeypatch, fake_nvcc, setting):
    setting("EFFORT", "none")
    gpu, seeds = StandIn(monkeypatch, real_stores=True), itertools.count()
    for seed in range(100):
        direct.check(seed, lambda *shape: ints(*shape, seed=next(seeds)))
    assert len(gpu.launches) == 100


def _one_wrong_value(launch, plan, values):
    launch(plan, values)
    values[-1][..., -1, -1] += 1


def _one_stray_store(launch, plan, values):
    launch(plan, values)
    values[-1].untyped_storage()[0] = 1


def _a_changed_operand(launch, plan, values):
    launch(plan, values)
    values[0][..., 0, 0].view(-1)[0] = 100


@pytest.mark.parametrize(
    ("kernel", "report"),
    [
        (lambda *_: None, "is wrong in"),
        (_one_wrong_value, "is wrong in 1 of"),
        (_one_stray_store, "outside the outputs"),
        (_a_changed_operand, "outside the outputs"),
    ],
)
def test_a_bad_kernel_is_reported(kernel, report, around_each_launch):
    around_each_launch(kernel)
    assert report in " ".join(faults_of(kernels.callers("cute-int32-pingpong", 0)[:1], 6))

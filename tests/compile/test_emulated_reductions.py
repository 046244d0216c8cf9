"""Reductions, heads and inputs by runs: the kernels' own code for them, run on the CPU."""

import math
from functools import partial

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.reference import Reference
from cutlass_templates.codegen.families.registry import candidate_families
from cutlass_templates.inductor.loss.head import Head
from cutlass_templates.runtime import program, reducing_launcher, tensors
from tests import kernel_cases as cases
from tests.compile.emulated_launcher import Compiler, EmulatedLauncher
from tests.drawn import calls, kernels

CPU = torch.device("cpu")
NAMES = [x for x in kernels.NAMES if x[:5] == "cute-" and x.split("-")[1] in kernels.DOMAIN_FORMS]
CONFIGS = [x for x in cases.SCHEDULES if x != cases.MULTICAST_SPLIT] + [cases.config(128, 80)]


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("emulated"))


@pytest.fixture(autouse=True)
def emulated(compiler, monkeypatch):
    monkeypatch.setattr(tensors, "require_on_gpu", lambda *_: None)
    for module in (program, reducing_launcher):
        monkeypatch.setattr(module, "Launcher", partial(EmulatedLauncher, compiler))


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", NAMES[:: 1 if metafunc.config.option.every_config else 9])


class SmallCall(calls.Call):
    def _sizes(self):
        sizes = super()._sizes()
        return sizes | {"batch": sizes["batch"] and min(sizes["batch"], 5)}


def test_drawn_calls_match_fp64(name, request):
    seed = request.config.getoption("--seed")
    make_call = partial(SmallCall, seed=seed, device=CPU, largest=600)
    assert not calls.check(kernels.callers(name, seed), 16, make_call)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize(("batch", "m", "n"), [(2, 290, 216), (1, 1, 8)])
def test_each_schedule_passes_the_tuners_check(config, batch, m, n):
    caller = cases.template_for_any_size(cases.EVERY_DOMAIN).generate(config)
    reference = Reference(ct.GemmProblem(m, n, 32, batch=batch, **cases.EVERY_DOMAIN), CPU)
    outs = caller.request._program(reference.inputs, reference.poisoned_outputs())
    assert reference.mismatch(outs) is None


def test_more_partials_than_the_second_kernel_loads_at_once():
    caller = cases.template_for_any_size(cases.EVERY_DOMAIN).generate(cases.SWAPPED)
    reference = Reference(ct.GemmProblem(3, 2104, 32, **cases.EVERY_DOMAIN), CPU)
    assert reference.mismatch(caller.request._program(reference.inputs)) is None


@pytest.mark.parametrize(
    "fields",
    [{"vocabulary": 216}, {"vocabulary": 203, "has_bias": True, "scale": 0.5, "cap": 3.0}],
)
def test_a_heads_kernel_passes_the_check_and_may_skip_its_second_run(fields):
    head = Head(width=32, trains=(True, True, False), logits_dtype="bf16", **fields)
    problem = head.task.problem.with_sizes({"m": 150})
    own = ct.CuteGemmTemplate(problem, "h100").generate(cases.PINGPONG).request._program
    reference = Reference(problem, CPU)
    (is_needed,) = (x for x in reference.inputs if x.dtype == torch.bool)
    for each in (own, own.conditional):
        assert reference.mismatch(each(reference.inputs, reference.poisoned_outputs())) is None
    is_needed.fill_(False)
    skipped = own.conditional(reference.inputs, reference.poisoned_outputs())
    assert all(each.isnan().all() for each in skipped[3:])


def test_nans_and_infinities_pass_as_in_torch():
    caller = cases.template_for_any_size(cases.EVERY_DOMAIN).generate(cases.PINGPONG)
    a, b = torch.zeros(40, 8).bfloat16(), torch.zeros(8, 200).bfloat16()
    y = -torch.ones(40, 200).bfloat16()
    y[1, 199], y[2, 0], y[2, 70], y[39, 5], y[5] = (
        math.nan,
        math.inf,
        -math.inf,
        math.inf,
        -math.inf,
    )
    _, *found = caller(a, b, g=torch.ones(1, 200).bfloat16(), whole=y, s=torch.zeros(6).bfloat16())
    expected = [y.float().sum(1), y.float().sum(0), y.float().amax(1), y.float().amax(0)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_without_split_k_a_rows_sum_depends_on_neither_m_nor_the_config():
    problem = ct.GemmProblem(64, 1000, 8, epilogue="sum(acc * x[n], n)", input_dtypes={"x": "fp32"})
    allowed = candidate_families(problem, kernels.H100, order="unsplit").configs()
    by_form = {
        (each.tile_n, each.schedule == "pingpong" and each.tile_n == 128): each for each in allowed
    }
    assert len(by_form) >= 4
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-9, 9, x, generator=generator).bfloat16() for x in ((150, 8), (8, 1000)))
    x = torch.randn(1000, generator=generator)
    template = ct.CuteGemmTemplate(problem.with_free_sizes(), "h100")
    first, *others = (template.generate(each) for each in by_form.values())
    expected = first(a, b, x)
    for caller in others:
        assert torch.equal(caller(a, b, x), expected)
        assert torch.equal(caller(a[141:], b, x), expected[141:])
    assert cases.config(128, 80) not in allowed
    assert not torch.equal(template.generate(cases.config(128, 80))(a, b, x), expected)

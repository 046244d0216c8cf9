"""One graph for every M, and the baseline as a rival."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import cutlass_templates as ct
from cutlass_templates.bench.inputs import cut, make_inputs
from cutlass_templates.inductor.autotune import baseline, contenders
from cutlass_templates.inductor.autotune.benchmark import Against
from cutlass_templates.inductor.task import Task
from cutlass_templates.spec.siblings import Siblings
from cutlass_templates.tune import api
from tests.host.stand_in import ints

CPU = torch.device("cpu")
W, BIAS = ints(64, 32), ints(64)
SIZES = (8, 16, 17, 200, 1000, 1025)


def fused(x, w, bias, residual):
    return F.linear(x, w, bias).relu() + residual


def plain(x, w, bias, residual):
    return F.linear(x, w, bias)


def sizes_on_our_kernels(gpu, function, first=8):
    compiled = torch.compile(function, backend="cutlass")
    result = set()
    for i, m in enumerate((first, *SIZES)):
        inputs = (ints(m, 32), W, BIAS, ints(m, 64))
        if i == 0:
            torch._dynamo.mark_dynamic(inputs[0], 0)
            torch._dynamo.maybe_mark_dynamic(inputs[-1], 0)
        gpu.launches.clear()
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert torch.equal(compiled(*inputs), function(*inputs))
        if gpu.launches:
            result.add(m)
    return result


def test_the_kernel_follows_the_bucket_and_not_the_first_size(gpu):
    a, b = ints(8, 1024), ints(4096, 1024).T
    torch._dynamo.mark_dynamic(a, 0)
    compiled = torch.compile(lambda a, b: a @ b, backend="cutlass")
    for each in (a, ints(16, 1024), ints(1025, 1024)):
        compiled(each, b)
    small, same, large = (each.launch for each in gpu.launches)
    assert small == same
    assert small.threads < large.threads


@pytest.mark.parametrize("function", [fused, plain])
@pytest.mark.parametrize("first", [8, 200])
def test_a_bucket_where_the_baseline_wins_runs_the_baseline(gpu, function, first):
    gpu.ours_us = lambda task, against: 1.0 if task.problem.m in (64, 768) else 11.0
    assert sizes_on_our_kernels(gpu, function, first) == {17, 1000}
    (entry,) = ct.report()
    assert [note.split(": ")[1][:5] for note in entry.notes[:5]] == ["basel", "cutla"] * 2 + [
        "basel"
    ]


def test_the_first_size_is_not_made_slower_for_the_other_buckets(gpu):
    gpu.ours_us = lambda task, against: 11.0 if against is Against.INDUCTOR else 1.0
    assert not sizes_on_our_kernels(gpu, fused)


def test_the_baseline_is_not_given_more_values_than_it_can_index(gpu, monkeypatch):
    monkeypatch.setattr(baseline, "MAX_VALUES", 64 * 1000)
    gpu.ours_us = lambda task, against: 1.0 if task.problem.m == 8 else 11.0
    assert sizes_on_our_kernels(gpu, fused) == {8, 16, 1025}


@pytest.fixture
def tunings(gpu, monkeypatch):
    """The effort that each M and K has been tuned with."""
    found = {}

    def tuned(template, device, effort=None):
        found.setdefault((template.problem.m, template.problem.k), effort)
        return template.generate()

    monkeypatch.setattr(api, "tuned", tuned)
    return found


def run_fused(compiled, m, k=32, **bounds):
    inputs = (ints(m, k), ints(64, k), BIAS, ints(m, 64))
    for each in (inputs[0], inputs[-1]) if bounds else ():
        torch._dynamo.mark_dynamic(each, 0, **bounds)
    assert torch.equal(compiled(*inputs), fused(*inputs))


@pytest.mark.parametrize(
    ("bounds", "effort", "wanted"),
    [
        ((2, 9999), "default", {16: "none", 64: "fast", 200: None, 768: "fast", 4096: "none"}),
        ((2, 9999), "max", dict.fromkeys([16, 64, 200, 768, 4096])),
        ((64, 257), "default", {64: "fast", 200: None, 768: "fast"}),
        ((65, 256), "default", {200: None}),
    ],
)
def test_only_buckets_within_the_bounds_are_tuned_and_far_ones_least(
    gpu, tunings, setting, bounds, effort, wanted
):
    setting("EFFORT", effort)
    compiled = torch.compile(fused, backend="cutlass")
    run_fused(compiled, 200, min=bounds[0], max=bounds[1])
    assert {m: each for (m, _), each in tunings.items()} == wanted
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in bounds:
            run_fused(compiled, m)
    assert len(gpu.launches) == 3


@pytest.mark.parametrize(
    ("first", "second", "is_reused"),
    [
        ((200, 32), (100, 32), True),
        ((200, 32), (200, 48), True),
        ((1100, 32), (5000, 32), True),
        ((200, 32), (99, 32), False),
        ((1, 32), (2, 32), False),
    ],
)
def test_a_second_size_near_the_first_is_not_tuned(gpu, tunings, first, second, is_reused):
    compiled = torch.compile(fused, backend="cutlass")
    for sizes in (first, second):
        ct.report(clear=True)
        run_fused(compiled, *sizes)
    assert (second not in tunings) == is_reused
    assert len(gpu.launches) == 2
    note = f"tuned as {first[0]}x64x32 bf16 rc, which was compiled before"
    assert (note in ct.report()[0].notes) == is_reused


def test_a_static_size_is_always_tuned(gpu, tunings):
    compiled = torch.compile(fused, backend="cutlass", dynamic=False)
    for m in (200, 190):
        run_fused(compiled, m)
    assert tunings == {(200, 32): None, (190, 32): None}


def test_a_plain_gemm_that_lost_to_cublas_is_not_timed_at_a_second_size(gpu):
    timed = set()
    gpu.ours_us = lambda task, against: timed.add(task.problem.m) or 11.0
    compiled = torch.compile(lambda x: x @ W.T, backend="cutlass")
    for m in (200, 190):
        compiled(ints(m, 32))
    assert 200 in timed and 190 not in timed and not gpu.launches


def problem(epilogue, **options):
    return ct.GemmProblem(40, 48, 32, epilogue=epilogue, **options)


GATED = problem("g = gate + x0[n]; g, up, relu(g) * up")
TASKS = {
    "every input": Task(
        problem("relu(acc + x0[n]) * x1[m] + x2[m,n] * x3", input_dtypes={"x3": "fp32"})
    ),
    "siblings": Task(problem("relu(acc + x0[n])"), Siblings("n", (32, 16))),
    "plain siblings": Task(problem(None), Siblings("n", (32, 16))),
    "packed": Task(GATED, packed=(1, 0)),
    "stacked": Task(problem("relu(gate) * up"), is_stacked=True),
}


@pytest.mark.parametrize("name", TASKS)
def test_each_baseline_computes_the_task(gpu, name):
    task = TASKS[name]
    assert Task.from_json(task.to_json()).to_json() == task.to_json()
    inputs = cut(task.problem.inputs, make_inputs(task.problem, CPU, exact=True), task.siblings)
    inputs = contenders.with_one_weight(inputs) if task.is_stacked else inputs
    expected = task.template(CPU).generate().request._program(inputs)
    for rival in (baseline.as_compiled(task, inputs), baseline.for_any_m(task.at(0), CPU)):
        torch.testing.assert_close(
            list(rival(*inputs)), task.results_of(expected), rtol=0.02, atol=0.05
        )


def test_the_baseline_takes_a_batch_of_one_and_keeps_equal_results_apart(gpu):
    task = Task(problem("y = relu(acc + x0[n]); y, y", out_dtype="fp32"))
    a, b, bias = ints(1, 40, 32), ints(1, 32, 48), ints(48)
    first, second = baseline.for_any_m(task.at(0), CPU)(a, b, bias)
    assert torch.equal(first.zero_() + second, torch.baddbmm(bias, a, b).relu().float())
    assert not first.any()


@pytest.mark.parametrize("bias", ["", "x0", "x0[n]", "x0[m]", "x0[m,n]"])
def test_the_baseline_in_inductors_table_is_one_call(bias):
    plain = problem(bias and f"acc + {bias}", input_dtypes={"x0": "bf16"} if bias else {})
    a, b, *rest = make_inputs(plain, CPU, exact=True)
    graph = make_fx(lambda *inputs: baseline.cublas(*inputs))(a, b, *rest)
    assert len([node for node in graph.graph.nodes if node.op == "call_function"]) == 1
    torch.testing.assert_close(graph(a, b, *rest)[0], a @ b + sum(rest), rtol=0.02, atol=0.05)


@pytest.mark.parametrize("options", [{}, {"cpp_wrapper": True}], ids=["python", "cpp_wrapper"])
def test_the_baseline_is_compiled_from_inside_the_pass(gpu, options):
    results = []

    def ours_us(task, against):
        inputs = (ints(8, 32), W.T, BIAS, ints(8, 64))
        results.extend(baseline.as_compiled(task, inputs)(*inputs))
        return 1.0

    gpu.ours_us = ours_us
    found = torch.compile(fused, backend="cutlass", options=options)(
        ints(8, 32), W, BIAS, ints(8, 64)
    )
    assert len(results) == len(gpu.launches) == 1
    assert torch.equal(results[0], found)


def test_a_bucket_that_the_baseline_wins_rounds_as_our_kernel_would(gpu):
    def function(x, w, v, bias):
        pair = F.linear(x, w, bias) * F.linear(x, v, bias)
        return pair, torch.addmm(bias, x.flip(1), w.T, alpha=0.5).relu()

    gpu.ours_us = lambda task, against: 1.0 if task.problem.m <= 16 else 11.0
    compiled, w = torch.compile(function, backend="cutlass"), torch.ones_like(W)
    for m, launches in ((8, 2), (200, 1)):
        x = torch.zeros(m, 32, dtype=torch.bfloat16)
        x[:, 0], x[:, 1] = 256, 1  # bf16 cannot hold 257
        torch._dynamo.mark_dynamic(x, 0)
        gpu.launches.clear()
        pair, scaled = compiled(x, w, w.clone(), torch.full_like(BIAS, -128))
        assert (pair.unique().tolist(), scaled.unique().tolist()) == ([16640], [0.5])
        assert len(gpu.launches) == launches

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.bench.library_calls import precision_of
from cutlass_templates.bench.profile import kernel_counts
from cutlass_templates.inductor.autotune import benchmark
from tests.gpu.helpers import assert_exact, exact, ints, our_launches


@pytest.fixture(autouse=True)
def _forced(setting):
    setting("FORCE", 1)


def check_exact(function, *inputs, launches=1, **options):
    compiled = torch.compile(function, **({"backend": "cutlass"} | options))
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    for found, expected in zip(compiled(*inputs), function(*wide), strict=True):
        assert_exact(found, expected)
    assert our_launches(lambda: compiled(*inputs)) == launches
    return compiled


def operands():
    return ints(256, 32), ints(256, 32).T


def test_mm_and_bmm():
    check_exact(lambda a, b: [a @ b], *operands())
    check_exact(lambda a, b: [a @ b], ints(3, 256, 32), ints(3, 256, 32).mT)


def test_inductor_options_under_the_default_backend():
    options = ct.inductor_options("default")
    check_exact(
        lambda a, b: [a @ b, (b @ a).relu()],
        *operands(),
        launches=2,
        backend="inductor",
        options=options,
    )
    stock = torch.compile(lambda a, b: a @ b * 2)
    stock(*operands())
    assert our_launches(lambda: stock(*operands())) == 0


@pytest.mark.parametrize("shape", [(), (256,), (256, 1), (256, 256)])
def test_addmm_with_each_shape_of_bias(shape):
    check_exact(
        lambda c, a, b: [torch.addmm(c, a, b, alpha=0.5, beta=2)], ints(*shape), *operands()
    )


def test_beta_zero_ignores_a_nan():
    nan = torch.full((256, 256), torch.nan, device="cuda", dtype=torch.bfloat16)
    check_exact(lambda c, a, b: [torch.addmm(c, a, b, beta=0).relu()], nan, *operands())


def test_outputs_that_are_not_elementwise():
    def function(a, b):
        y = a @ b
        z = y.relu()
        return y + y.T, z, z + z

    check_exact(function, *operands())


def test_an_input_that_starts_one_value_late():
    a, b = operands()
    compiled = check_exact(lambda a, b: [(a @ b).relu()], a, b)
    late = ints(a.numel() + 1)[1:].view_as(a)
    assert_exact(compiled(late, b)[0], exact(late, b).relu())


def test_one_graph_serves_every_size():
    def function(x, w, residual):
        return [F.linear(x, w).relu() + residual]

    w = ints(256, 32)
    compiled = check_exact(function, ints(3, 100, 32), w, ints(3, 100, 256), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, tokens in ((2, 17), (5, 1000)):
            x, residual = ints(batch, tokens, 32), ints(batch, tokens, 256)
            assert_exact(compiled(x, w, residual)[0], exact(x, w.T).relu() + residual)


@pytest.mark.parametrize("dynamic", [True, None])
def test_dynamic_shapes_with_an_epilogue_run_their_comparisons(dynamic, setting, cache_dir, logged):
    for name, value in (("FORCE", 0), ("STRICT", 0), ("CACHE_DIR", cache_dir)):
        setting(name, value)
    model = torch.nn.Sequential(torch.nn.Linear(768, 3072), torch.nn.GELU()).cuda().bfloat16()
    compiled = torch.compile(model.requires_grad_(False), backend="cutlass", dynamic=dynamic)
    for m in (4096, 2000):
        x = torch.randn(m, 768, device="cuda").bfloat16()
        torch.testing.assert_close(compiled(x), model(x), rtol=0.02, atol=0.01)
        assert our_launches(partial(compiled, x)) == 1
    assert "leaving GEMMs" not in logged.text


@pytest.mark.parametrize("option", ["pipeline_max_autotune_gemm", "autotune_in_subproc"])
def test_other_ways_to_autotune(option, setting, monkeypatch):
    setting("FORCE", 0)
    monkeypatch.setattr(benchmark, "run", lambda *_: benchmark.Outcome(1.0, 100.0))
    check_exact(lambda a, b: [a @ b], *operands(), options={option: True})


def test_the_report_lists_each_product_once_and_truly():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pointwise = torch.nn.Conv2d(64, 64, 1, bias=False)
            self.window = torch.nn.Conv2d(64, 64, 3)

        def forward(self, image, a, b, codes, scales):
            wide = torch.mm(a, b, out_dtype=torch.float32)
            return self.window(self.pointwise(image)), wide, F.linear(a, codes.to(a.dtype)) * scales

    model = Model().cuda().bfloat16().to(memory_format=torch.channels_last).requires_grad_(False)
    image = ints(2, 8, 8, 64).permute(0, 3, 1, 2)
    inputs = image, *operands(), ints(64, 32, dtype=torch.int8), ints(64)
    compiled = torch.compile(model, backend="cutlass")
    compiled(*inputs)
    kernels = {entry.module: entry.kernel for entry in ct.report()}
    assert (len(ct.report()), kernels["window"]) == (4, None), ct.report()
    assert kernels["pointwise"]
    count = sum(entry.count for entry in ct.report() if entry.kernel)
    assert our_launches(partial(compiled, *inputs)) == count >= 2


def test_an_entry_of_tf32_training_is_either_ours_or_left():
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 64))
    compiled, x = torch.compile(model.cuda(), backend="cutlass"), ints(256, 64).float()
    with precision_of(ct.GemmProblem(1, 1, 1, "tf32")):
        compiled(x).sum().backward()
        launches = our_launches(lambda: compiled(x).sum().backward())
    assert sum(entry.count for entry in ct.report()) == 5
    assert sum(entry.count for entry in ct.report() if entry.kernel) == launches
    assert not any(
        entry.kernel and "left to the baseline" in " ".join(entry.notes) for entry in ct.report()
    )


def test_siblings_are_one_launch():
    def function(x, *weights):
        return [F.linear(x, w, w[:, 0]) for w in weights]

    for rows in (4, 300):
        torch.compiler.reset()
        check_exact(function, ints(2, rows, 32), ints(512, 32), ints(128, 32), ints(144, 32))


def test_a_stacked_weight_is_one_launch_and_nothing_else():
    def function(x, w, bias):
        whole = F.linear(x, w, bias)
        gate, up = whole.chunk(2, -1)
        return [gate.relu() * up, whole]

    inputs = (ints(3, 100, 32), ints(512, 32), ints(512))
    compiled = check_exact(function, *inputs)
    assert kernel_counts(lambda: compiled(*inputs)).total() == 1


def decode_step(x, gate, up, down):
    h = (x.float() * x.float().abs().amax(-1, keepdim=True)).to(x.dtype)
    y = x + F.linear(F.linear(h, gate).clamp(0, 1) * F.linear(h, up).sign(), down)
    return [F.linear(y.clamp(-1, 1), w) for w in (gate, up)]


@pytest.mark.parametrize("shape", [(1, 64), (1, 1, 64)])
@pytest.mark.parametrize(("ours_us", "launches"), [(1.0, 3), (100.0, 0)])
def test_one_row_is_taken_from_max_autotunes_sums(shape, ours_us, launches, setting, monkeypatch):
    setting("FORCE", 0)
    monkeypatch.setattr(benchmark, "run", lambda *_: benchmark.Outcome(ours_us, 10.0))
    inputs = ints(*shape), ints(96, 64), ints(96, 64), ints(64, 96)
    mode = "max-autotune-no-cudagraphs"
    compiled = check_exact(decode_step, *inputs, launches=launches, mode=mode)
    kernels = kernel_counts(lambda: compiled(*inputs))
    assert all(name.startswith(("cutlass_", "triton_")) for name in kernels), kernels


def test_one_row_with_a_bias_is_one_launch():
    inputs, mode = (ints(1, 64), ints(96, 64), ints(96)), "max-autotune-no-cudagraphs"
    compiled = check_exact(lambda x, w, c: [F.linear(x, w, c).relu()], *inputs, mode=mode)
    assert kernel_counts(lambda: compiled(*inputs)).total() == 1


def test_our_row_meets_a_triton_row_that_leads_the_table(setting, logged):
    setting("FORCE", 0)
    a, b = ints(257, 64)[1:], ints(256, 64).T
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    compiled = torch.compile(lambda a, b: a[8:] @ b, backend="cutlass", options=options)
    assert_exact(compiled(a, b), exact(a[8:], b))
    assert " meets triton_mm" in logged.text


def test_buckets_run_the_baseline_or_ours_under_cuda_graphs(setting, monkeypatch, cache_dir):
    def rigged(task, *rest):
        assert measured(task, *rest).stock_us > 0
        return benchmark.Outcome(1.0 if task.problem.m in (64, 300) else 20.0, 10.0)

    def function(x, w, residual):
        return F.linear(x, w).relu() + residual

    measured = benchmark._measure
    monkeypatch.setattr(benchmark, "run", rigged)
    setting("FORCE", 0)
    compiled, w = torch.compile(function, backend="cutlass", mode="reduce-overhead"), ints(256, 32)
    for m, launches in ((300, 1), (2, 0), (17, 1), (129, 0), (8192, 0)):
        x, residual = ints(m, 32), ints(m, 256)
        for each in (x, residual):
            torch._dynamo.mark_dynamic(each, 0)
        compiles = log.counters["compiled"]
        with torch.compiler.set_stance("default" if m == 300 else "fail_on_recompile"):
            for _ in range(3):
                assert_exact(compiled(x, w, residual), exact(x, w.T).relu() + residual)
            assert our_launches(partial(compiled, x, w, residual)) == launches
        assert m == 300 or log.counters["compiled"] == compiles


class TwoLayers(torch.nn.Module):
    def forward(self, x, first, q, k):
        y = F.linear(x, first).clamp(-1, 1)
        return [F.linear(y, q), F.linear(y, k)]


def two_layer_inputs(m=304):
    """Inductor may pad an M that is no multiple of 8, which gives each GEMM its own operand."""
    return ints(m, 32), ints(256, 32), ints(256, 256), ints(64, 256)


def test_cpp_wrapper():
    check_exact(TwoLayers(), *two_layer_inputs(), launches=2, options={"cpp_wrapper": True})


LOAD = """
import sys, torch, cutlass_templates as ct
from tests.gpu.helpers import assert_exact, our_launches
from tests.gpu.test_compile import TwoLayers, two_layer_inputs
ct.register_ops()
model = torch._inductor.aoti_load_package(sys.argv[1])
for inputs in map(two_layer_inputs, (5, 2000)):
    for found, expected in zip(model(*inputs), TwoLayers()(*(x.double() for x in inputs))):
        assert_exact(found, expected)
print(our_launches(lambda: model(*inputs)))
"""


def test_an_exported_package_runs_frozen_in_a_new_process(tmp_path, setting):
    shapes = ({0: torch.export.Dim("rows", max=4096)}, None, None, None)
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(TwoLayers(), two_layer_inputs(), dynamic_shapes=shapes),
        package_path=str(tmp_path / "model.pt2"),
        inductor_configs=ct.inductor_options(None),
    )
    setting("FROZEN", 1)
    output = subprocess.check_output(
        [sys.executable, "-c", LOAD, path], cwd=Path(__file__).parents[2]
    )
    assert output.split()[-1] == b"2"


def test_what_we_cannot_take_falls_back_with_its_reason(logged):
    with precision_of(ct.GemmProblem(64, 64, 32, "tf32")):
        check_exact(lambda a, b: [a @ b], ints(64, 32).float(), ints(32, 64).float(), launches=0)
    assert "only in layout rc" in logged.text


@pytest.mark.parametrize(("ours_us", "launches"), [(1.0, 2), (100.0, 0)])
def test_the_faster_of_ours_and_the_baseline_is_chosen(ours_us, launches, setting, monkeypatch):
    setting("FORCE", 0)
    monkeypatch.setattr(benchmark, "run", lambda *_: benchmark.Outcome(ours_us, 10.0))
    check_exact(lambda a, b: [a @ b, (b @ a).relu()], *operands(), launches=launches)


SCRIPT = """
import json, torch
torch.manual_seed(0)
nn = torch.nn
model = nn.Sequential(nn.Linear(512, 2048), nn.GELU("tanh"), nn.Linear(2048, 512))
model = model.cuda().bfloat16().requires_grad_(False)
x = torch.randn(4096, 512, device="cuda", dtype=torch.bfloat16)
compiled = torch.compile(model, backend="cutlass", mode="max-autotune")
for _ in range(3):
    torch.testing.assert_close(compiled(x), model(x), rtol=0.02, atol=0.02)
import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.bench.profile import kernel_counts, ours_among
print(json.dumps({
    "work": log.counters,
    "report": str(ct.report()),
    "ours": ours_among(kernel_counts(lambda: compiled(x))),
    "graph_hits": torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"],
    "random": torch.rand(1, device="cuda").item(),
}))
"""


def test_a_second_process_does_no_tuning(tmp_path, cache_dir, setting):
    for name, value in (("FORCE", 0), ("EFFORT", "fast"), ("CACHE_DIR", cache_dir)):
        setting(name, value)

    def run():
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT], env=env, stdout=subprocess.PIPE, check=True
        )
        return json.loads(done.stdout.splitlines()[-1])

    cold, warm = run(), run()
    assert cold["work"]["tuned"] == 2
    assert cold["ours"]
    assert all(name in cold["report"] for name in cold["ours"])
    assert warm == cold | {"work": {}, "graph_hits": 1}

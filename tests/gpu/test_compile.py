import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates.inductor import race
from tests.gpu.helpers import assert_exact, exact, ints, our_launches


@pytest.fixture(autouse=True)
def _forced(setting):
    setting("FORCE", 1)
    with torch._inductor.config.patch(fx_graph_cache=False, shape_padding=False):
        yield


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


def test_what_we_cannot_take_falls_back_with_its_reason(logged):
    a, b = (x.float() for x in operands())
    check_exact(lambda a, b: [(a @ b).relu()], a, b, launches=0)
    assert "not fp32" in logged.text
    check_exact(lambda a, b: [a @ b], ints(64, 33), ints(33, 64), launches=0)
    assert "TMA cannot address A" in logged.text


@pytest.mark.parametrize(("ours_us", "launches"), [(1.0, 2), (100.0, 0)])
def test_the_faster_of_ours_and_stock_is_chosen(ours_us, launches, setting, monkeypatch):
    setting("FORCE", 0)
    monkeypatch.setattr(race.Race, "run", lambda *_: race.Outcome(ours_us, 10.0))
    with fresh_cache():
        check_exact(lambda a, b: [a @ b, (b @ a).relu()], *operands(), launches=launches)


def test_training_matches_fp32_as_closely_as_eager():
    model = torch.nn.Sequential(
        torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256)
    ).cuda()
    x = torch.randn(4, 96, 256, device="cuda", requires_grad=True)

    def step(run, enabled=True):
        with torch.autocast("cuda", torch.bfloat16, enabled):
            y = run(x)
        return y.float(), *torch.autograd.grad(y.float().square().sum(), (x, *model.parameters()))

    compiled = torch.compile(model, backend="cutlass")
    for ours, eager, true in zip(step(compiled), step(model), step(model, False), strict=True):
        assert (ours - true).norm() <= 1.5 * (eager - true).norm()
    assert our_launches(lambda: step(compiled)) == 6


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
from cutlass_templates import log
from cutlass_templates.bench.profile import kernel_counts, ours_among
print(json.dumps({
    "work": log.counters,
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
    assert warm == cold | {"work": {}, "graph_hits": 1}

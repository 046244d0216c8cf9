"""`ct.gemm` and its kin inside a compiled or an exported function."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

import cutlass_templates as ct
from cutlass_templates.direct import tracing
from cutlass_templates.inductor.passes import direct_calls
from tests.host.stand_in import ints

W, OTHER, BIAS, TABLE = ints(32, 128).T, ints(32, 128, seed=1).T, ints(32), ints(32, seed=2)
OFFSETS, PICKS = (torch.tensor(x, dtype=torch.int32) for x in ([3, 8], [5, 0, 1, 1, 7, 2, 3, 4]))
GROUPS, FP8 = ints(2, 32, 128).mT, torch.float8_e4m3fn
QUANTIZED, HALF = ct.QuantizedWeight(W, "int8"), np.float64(0.5)


def into(x):
    out = x.new_empty(x.shape[0], 32, dtype=torch.float32)
    ct.gemm(x, W, "relu(acc)", out=out)
    return out


CALLS = {
    "plain": lambda x: ct.gemm(x, W),
    "inputs": lambda x: ct.gemm(x, W, "acc * alpha + bias[n]", alpha=0.5, bias=BIAS),
    "gated": lambda x: ct.gemm(x, (W, OTHER), "relu(gate) * up", out_dtype=torch.float32),
    "several": lambda x: ct.gemm(x, W, "acc > 0, sum(acc, n), amax(acc, m)"),
    "folded": lambda x: ct.gemm(x.expand(2, 3, -1, -1), W, "acc + bias[n]", bias=BIAS),
    "batched": lambda x: ct.gemm(x.expand(2, -1, -1), GROUPS),
    "function": lambda x: ct.gemm(x, W, lambda acc, bias: F.gelu(2 * acc + bias), bias=BIAS),
    "closure": lambda x: ct.gemm(x, W, lambda y: ((TABLE * y).clamp(max=2.5).half(), y.sum(-1))),
    "out": into,
    "fp8": lambda x: ct.fp8_gemm(x.to(FP8), W.to(FP8), fast_accum=True),
    "grouped": lambda x: ct.grouped_gemm((x, PICKS), GROUPS, OFFSETS, "relu(acc)"),
    "quantised": lambda x: ct.gemm(x[None], QUANTIZED, "silu(acc)"),
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def _reset():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_size_on_the_same_kernel(direct, name):
    compiled = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True)
    for m in (24, 9, 40):
        torch._dynamo.mark_dynamic(x := ints(m, 128), 0)
        with torch.compiler.set_stance("default" if m == 24 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(x), CALLS[name](x), rtol=0, atol=0)
        assert direct.problems[-1] == direct.problems[-2]
    assert len(direct.launches) == 6


@pytest.mark.parametrize("name", CALLS)
def test_it_is_exported(direct, name):
    shapes = [{0: torch.export.Dim("m", min=8)}]
    exported = torch.export.export(Module(CALLS[name]), (ints(24, 128),), dynamic_shapes=shapes)
    found = exported.run_decompositions().module()(x := ints(9, 128))
    torch.testing.assert_close(found, CALLS[name](x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y: (TABLE - y, TABLE / y, 1 - y, 2**y, TABLE**y, y / TABLE, -y),
        lambda y: (TABLE < y, torch.le(y, 0.5), (y > 0) & (y < 3)),  # noqa: SIM300
        lambda y: (y.where(y > 0, TABLE), TABLE.where(y > 0, y), torch.where(y > 0, 1.0, y)),
        lambda y: (F.silu(y), F.gelu(y, approximate="tanh"), F.leaky_relu(y, 0.25), F.relu(y)),
        lambda y: (torch.sub(TABLE, y, alpha=2), y.to(torch.float16), torch.amax(y, dim=-2)),
    ],
)
def test_dynamo_reads_a_function_as_eager_does(direct, monkeypatch, epilogue):
    texts, trace = [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda *x: texts.append(trace(*x)[0]) or ("acc", {}))

    def function(x):
        return ct.gemm(x, W, epilogue)

    function(ints(8, 128))
    torch.compile(function, backend="eager", fullgraph=True)(ints(8, 128))
    assert len(texts) > 1 and set(texts) == {texts[0]}


@pytest.mark.parametrize("epilogue", [lambda y: (y <= 1, y >= 1, y != 1), lambda y: ~(y == 1)])
def test_a_function_that_dynamo_may_not_trace_is_right_all_the_same(direct, epilogue):
    def function(x):
        return ct.gemm(x + 1, W, epilogue)

    found = torch.compile(function, backend="aot_eager")(x := ints(8, 128))
    torch.testing.assert_close(found, epilogue((x + 1) @ W))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ct.gemm(x, W, out_dtype="fp32"),
        lambda x: ct.gemm(x, W, lambda acc: acc * HALF),
        CALLS["folded"],
    ],
)
def test_inductor_takes_what_eager_takes(direct, call):
    found = torch.compile(lambda x: call(x + 1) * 2, backend="cutlass")(x := ints(8, 128))
    torch.testing.assert_close(found, call(x + 1) * 2, rtol=0, atol=0)


@pytest.mark.parametrize("start", ["", "a = rms_norm(a, 1, 1e-6); "])
def test_under_aotinductor_it_is_a_tuned_call_with_its_numbers_built_in(direct, start):
    def function(x):
        return ct.gemm(x, W, start + "y = acc * s; y * y + t0", s=-0.5, t0=2)

    exported = torch.export.export(Module(function), (x := ints(1, 128),)).run_decompositions()
    graph = make_fx(exported.module(), tracing_mode="fake", _allow_non_fake_inputs=True)(x)
    with V.set_aot_compilation(True):
        direct_calls.embed(graph.graph)
    graph.recompile()
    assert "fused_one" in graph.code and "matrix_gemm.default" not in graph.code
    torch.testing.assert_close(graph(x), function(x), rtol=0, atol=0)


def test_a_number_that_changes_is_not_stale(direct):
    def scaled(x, alpha):
        return ct.gemm(x, W, "acc * s", s=alpha), ct.gemm(x, W, lambda acc: acc + alpha)

    compiled, x = torch.compile(scaled, backend="aot_eager", fullgraph=True), ints(8, 128)
    for alpha in (0.5, 2.0, 3.0, 4, 5, 6):
        torch.testing.assert_close(compiled(x, alpha), scaled(x, alpha), rtol=0, atol=0)


def test_only_a_backward_pass_that_runs_is_refused(direct):
    y = torch.compile(CALLS["plain"], backend="aot_eager", fullgraph=True)(
        ints(8, 128).requires_grad_()
    )
    with pytest.raises(ct.CantImplementError, match="has no gradient"):
        y.sum().backward()


def test_a_bad_call_names_its_fault(direct):
    with pytest.raises(Exception, match="no value is given for it"):
        torch.compile(lambda x: ct.gemm(x, W, "acc + bias[n]"), backend="eager")(ints(8, 128))


def test_a_call_of_format_1_still_runs(direct):
    text = Path(__file__).with_name("gemm_call_format_1.txt").read_text()
    (found,) = torch.ops.cutlass_templates.gemm(text, [x := ints(8, 128), W, BIAS], [0.5])
    torch.testing.assert_close(found, (x @ W * 0.5 + BIAS).relu().float(), rtol=0, atol=0)


def test_register_ops_lets_a_saved_program_load(direct, tmp_path):
    exported = torch.export.export(Module(CALLS["plain"]), (ints(8, 128),))
    torch.export.save(exported, path := tmp_path / "model.pt2")
    code = f"import torch, cutlass_templates as ct; ct.register_ops(); torch.export.load('{path}')"
    subprocess.run([sys.executable, "-c", code], check=True)

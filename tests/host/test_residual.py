"""The residual stream in fp32, and products of one row that are never rounded."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.fx import Interpreter
from torch.fx.node import map_arg

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.autotune import contenders
from cutlass_templates.inductor.graph import nodes, rounding
from cutlass_templates.inductor.passes import fusion, recording, residual
from cutlass_templates.inductor.passes import norm as norm_pass
from cutlass_templates.workload.reader import read_workload
from tests.block_models import Blocks, block_inputs, error, llama_norm
from tests.host.stand_in import StandIn
from tests.host.test_gemv_pass import as_on_a_gpu
from tests.switches import without_split_k

CPU = torch.device("cpu")
#: The types of each sum's residual input, and of its outputs.
NARROW = [("bf16", "bf16")] * 3
WIDE = [("bf16", "fp32"), ("fp32", "fp32"), ("fp32", "bf16")]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class AsInductor(Interpreter):
    """It rounds only what a library call reads or writes, and what is returned."""

    def run_node(self, node):
        def read(each):
            value, wanted = self.env[each], nodes.value(each)
            if wanted is None or wanted.dtype not in rounding.NARROW:
                return value
            return value.to(wanted.dtype if rounding._loads_from_memory(node) else torch.float32)

        if node.op not in ("call_function", "output"):
            return super().run_node(node)
        args, kwargs = map_arg((node.args, node.kwargs), read)
        if node.target is nodes.CONVERT and not node.meta.get(rounding.BARRIER):
            args = args[0], torch.float32 if args[1] in rounding.NARROW else args[1]
        return args[0] if node.op == "output" else node.target(*args, **kwargs)


def stream(x, gain, *weights):
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        x = x + F.linear(F.silu(F.linear(llama_norm(x, gain), up)), down)
    return x


def drawn(rows):
    weights = [torch.randn(64, 64) / 32 for _ in range(6)]
    return [each.bfloat16() for each in (torch.randn(1, rows, 64), torch.randn(64), *weights)]


def fused(function, *inputs, trace=survey.trace):
    module = trace(function, *inputs)
    fusion.fuse(module.graph)
    module.graph.lint()
    return module, AsInductor(module).run(*inputs)


def sums(problems):
    found = [x for x in problems if "acc) + x0" in (x.epilogue or "") and "rsqrt" not in x.epilogue]
    return [(dict(x.input_dtypes)["x0"], *(y.dtype.name for y in x.outputs)) for x in found]


def stored_casts(module):
    """Each would be a launch of Inductor's."""
    return [x for x in module.graph.nodes if rounding.ELIDED in x.meta and rounding.is_stored(x)]


@pytest.fixture
def deferred(gpu, monkeypatch):
    """Every stream is large, and every RMSNorm after a GEMM is fused."""
    monkeypatch.setattr(norm_pass, "MIN_DEFERRED_VALUES", 1)
    monkeypatch.setattr(residual, "MAX_SMALL_VALUES", 0)
    gpu.ours_us = lambda task, against: 1.0 if task.problem.reduced_outputs else 9.0


@pytest.mark.parametrize(("tokens", "is_deferred"), [(1, False), (8, False), (8, True)])
def test_layers_are_as_near_fp64_as_the_baseline(gpu, request, tokens, is_deferred):
    if is_deferred:
        request.getfixturevalue("deferred")
    model = Blocks(width=128, rotate=lambda x, cos, sin: x).bfloat16()
    inputs = block_inputs(1, tokens, width=128)
    exact = copy.deepcopy(model).double()(*(x.double() for x in inputs))
    weights = dict(model.named_parameters())

    def function(*values):
        own = dict(zip(weights, values[3:], strict=True))
        return torch.func.functional_call(model, own, values[:3])

    inputs += weights.values()
    baseline = error(AsInductor(survey.trace(function, *inputs)).run(*inputs), exact)
    module, found = fused(function, *inputs)
    assert error(found, exact) < 1.1 * baseline < 0.8 * error(function(*inputs), exact)
    assert (len(gpu.launches), stored_casts(module)) == (8, [])


def test_a_small_stream_is_stored_once_in_fp32(gpu):
    fused(stream, *drawn(8))
    assert sums(gpu.problems) == WIDE
    timed = next(x for x in gpu.subgraphs if sums([x.calls[0][0].problem]) == WIDE[1:2])
    after = timed.function("after", CPU, lambda task, inputs: task.empty_results(inputs)[0])
    stored = after(*contenders.subgraph_inputs(timed, CPU))
    assert [x.dtype for x in stored] == [torch.float32, torch.bfloat16]  # the sum, and its norm


def test_layers_share_their_comparisons(gpu):
    x, gain, *weights = drawn(8)
    fused(stream, x, gain, *weights, *(each.clone() for each in weights))
    assert sums(gpu.problems) == [WIDE[0], *[WIDE[1]] * 4, WIDE[2]]
    assert sums(x.calls[0][0].problem for x in gpu.subgraphs) == WIDE


def test_a_gemvs_norm_gets_a_16_bit_copy(gpu):
    gpu.ours_us = lambda task, against: 1.0 if task.problem.graph.norm else 9.0
    fused(stream, *drawn(1))
    assert sums(gpu.problems) == [(*WIDE[0], "bf16"), (*WIDE[1], "bf16"), WIDE[2]]


def test_a_fused_norm_reads_the_unrounded_sum(gpu, deferred):
    fused(stream, *drawn(8))
    assert sums(gpu.problems) == [(*WIDE[0], "bf16", "fp32"), (*WIDE[1], "bf16", "fp32"), WIDE[2]]
    assert gpu.problems[3].epilogue == "t0 = bf16(acc) + x0[m,n]; t0, t0 * x1[n], sum(t0 * t0, n)"


def test_the_last_norm_reads_fp32_if_the_stream_is_in_fp32(gpu, deferred):
    fused(lambda x, gain, *weights: llama_norm(stream(x, gain, *weights), gain), *drawn(8))
    assert sums(gpu.problems)[-1] == ("fp32", "fp32")


@pytest.mark.parametrize(("behind_us", "is_wide"), [(0.9, True), (1.1, False)])
def test_a_stream_stays_in_fp32_for_the_cost_of_its_bytes(
    gpu, deferred, monkeypatch, behind_us, is_wide
):
    """The two smaller rewrites save 1 us each, and fp32 is worth 1 us."""
    monkeypatch.setattr(residual, "_BYTES_PER_US", 4 * 8 * 64)
    gpu.ours_us = lambda task, against: 8 + behind_us if task.problem.reduced_outputs else 9.0
    fused(stream, *drawn(8))
    assert [x[1] for x in sums(gpu.problems)] == ["fp32" if is_wide else "bf16"] * 2 + ["bf16"]


def test_what_is_timed_has_no_cast_to_store(gpu, deferred):
    fused(stream, *drawn(8))
    timed = [x for x in gpu.subgraphs if len(x.calls) == 2]
    assert [x.calls[0][0].problem.with_free_sizes() for x in timed] == gpu.problems[1:4:2]
    assert not timed[1].needs_inductor


def test_a_sum_that_the_norms_own_readers_add_to_stays_narrow(gpu, deferred):
    def function(x, gain, first, second, *_):
        hidden = x + F.linear(x, first)
        return hidden + F.linear(llama_norm(hidden, gain), second)

    module, _ = fused(function, *drawn(8))
    assert (sums(gpu.problems), stored_casts(module)) == ([("bf16", "bf16", "bf16", "fp32")], [])


def test_a_large_stream_that_inductors_norm_reads_stays_narrow(gpu, monkeypatch):
    monkeypatch.setattr(residual, "MAX_SMALL_VALUES", 8 * 64 - 1)
    fused(stream, *drawn(8))
    assert sums(gpu.problems) == NARROW


def test_a_sum_that_is_returned_goes_on_rounded(gpu):
    def function(x, gain, *weights):
        return (hidden := stream(x, gain, *weights[:2])), stream(hidden, gain, *weights[2:])

    fused(function, *drawn(8))
    assert sums(gpu.problems) == [NARROW[0], WIDE[0], WIDE[2]]


@pytest.mark.parametrize(
    "switch", [without_split_k, lambda: torch._inductor.config.patch(emulate_precision_casts=True)]
)
def test_switches_that_fix_the_bits_keep_every_rounding(gpu, switch):
    with switch():
        fused(stream, *drawn(8))
    assert sums(gpu.problems) == NARROW


def test_training_keeps_every_rounding(gpu):
    module = survey.trace(stream, *(inputs := drawn(8)))
    next(iter(module.graph.nodes)).name = "primals_1"  # as AOTAutograd names a forward graph's
    fusion.fuse(module.graph)
    AsInductor(module).run(*inputs)
    assert sums(gpu.problems) == NARROW


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_product_that_was_a_sum_is_rounded_only_if_it_is_stored(gpu, is_returned):
    def function(x, w):
        product = F.linear(x, w)
        return F.silu(product) * x, *[product] * is_returned

    x, _, w, *_ = drawn(1)
    fused(function, x[0], w, trace=as_on_a_gpu)
    assert ("bf16" in gpu.problems[0].epilogue) == is_returned


def test_a_frozen_cache_serves_the_form_that_it_has(fake_nvcc, monkeypatch, setting):
    gpu, inputs = StandIn(monkeypatch, real_stores=True), drawn(8)
    setting("EFFORT", "fast")
    for is_marked, expected in ((False, NARROW), (True, WIDE)):
        setting("FROZEN", 0)
        with monkeypatch.context() as patch:
            if not is_marked:
                patch.setattr(residual, "mark", lambda graph: False)
            fused(stream, *inputs)
        setting("FROZEN", 1)
        gpu.launches.clear()
        fused(stream, *inputs)
        assert sums(gpu.problems) == expected


def test_a_recording_has_both_forms(gpu, tmp_path):
    with ct.record(path := tmp_path / "work.csv"):
        recording.note_graph(survey.trace(stream, *drawn(8)).graph)
    assert {*sums(row.problem() for _, row in read_workload(path).rows)} == {*WIDE, *NARROW}

"""Quantised weights in a graph, up to the launch."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.lowering import call_spec, dispatch
from cutlass_templates.inductor.passes import early_b, fusion
from cutlass_templates.runtime import tinygemm
from cutlass_templates.workload.reader import read_workload
from tests import block_models
from tests import quantized_models as models
from tests.host.helpers import command
from tests.host.stand_in import rewritten
from tests.quantized_models import BF16, BY_GROUP, INT8, MODELS, PACKED, POINTS, SMALL, K, N, whole

X = whole(-1, 1, 5, K)


@pytest.fixture(autouse=True, scope="module")
def _tinygemm_on_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_weight_int4pack_mm", models.tinygemm_on_cpu, "CPU")
        yield


def formats(gpu):
    return [each._quantized for each in gpu.problems]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_one_launch_on_its_stored_tensors(gpu, name):
    function, inputs = models.at(name, 5)
    graph = rewritten(function, *inputs)
    assert formats(gpu) == [MODELS[name][2]]
    assert torch.equal(graph(*inputs), function(*inputs))
    homes = {x.untyped_storage().data_ptr() for x in inputs}
    assert {x.untyped_storage().data_ptr() for x in gpu.values[0][:-1]} == homes
    left = [x.target for x in graph.graph.nodes if x.op == "call_function"]
    assert [x for x in left if not x.is_view and x != torch.ops.aten.reshape.default] == [
        dispatch.FUSED_ONE_OP
    ]


def scaled(unpack):
    return models.by_groups(unpack), (PACKED, BY_GROUP)


def halves(packed):
    return torch.cat([packed & 15, packed >> 4], -1)


NEAR_MISSES = {
    "less 7": scaled(lambda x: models.low_first(x).char() - 7),
    "wraps around": scaled(lambda x: models.low_first(x) - 8),
    "one code clamped": scaled(lambda x: models.low_first(x).clamp(max=14)),
    "in halves": scaled(halves),
    "the low one twice": scaled(lambda x: torch.stack([x & 15, x & 15], -1).flatten(1)),
    "pairs of rows": scaled(lambda x: torch.stack([x & 15, x >> 4], 1).flatten(1)),
    "columns reversed": scaled(lambda x: models.low_first(x).flip(1)),
    "scales along k": (lambda x, q, s: F.linear(x, q.to(BF16) * s), (SMALL, models.scales(K))),
    "interleaved groups": (
        lambda x, q, s: F.linear(x, (q.view(N, 64, 4).to(BF16) * s[:, None]).flatten(1)),
        (SMALL, BY_GROUP),
    ),
    "groups of 16": (
        lambda x, q, s: F.linear(x, (q.view(N, -1, 16).to(BF16) * s).flatten(1)),
        (SMALL, models.scales(N, K // 16, 1)),
    ),
    "a difference of bytes": (
        lambda x, q, s, z: F.linear(
            x, ((q.view(N, 4, -1) - z[..., None]) * s[..., None]).flatten(1)
        ),
        (INT8, BY_GROUP, POINTS),
    ),
    "points in fp32": (
        lambda x, q, s, z: F.linear(x, ((q.float() - z) * s).to(BF16)),
        (SMALL, models.scales(N, 1), torch.full((N, 1), 0.3)),
    ),
    "codes along n": (lambda x, q: x @ q.to(BF16), (SMALL.T.contiguous(),)),
    "a reshape for a transpose": (lambda x, q: x @ q.to(BF16).view(K, N), (SMALL,)),
    "computed codes": (lambda x, w: F.linear(x, (w * 2).char().to(BF16)), (SMALL.to(BF16),)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_any_other_weight_stays_dense(gpu, name):
    function, tensors = NEAR_MISSES[name]
    rewritten(lambda *inputs: function(*inputs).relu(), X, *tensors)
    assert formats(gpu) == [None]


def test_an_int4_layout_that_we_do_not_know_is_left_with_its_reason(gpu):
    packed, pairs = models.tinygemm_weight()
    graph = survey.trace(models.tinygemm, X, packed.view(N // 8, -1, 32, 2), pairs)
    fusion.fuse(graph.graph)
    (entry,) = ct.report()
    assert not entry.kernel and "8 inner tiles" in entry.notes[0]


def test_a_gated_pair_and_rotated_siblings_are_a_launch_each(gpu):
    def gated(x, *tensors):
        return F.silu(models.tinygemm(x, *tensors[:2])) * models.tinygemm(x, *tensors[2:])

    def rotated(x, cos, sin, *tensors):
        products = (models.tinygemm(x, *tensors[i : i + 2]) for i in (0, 2, 4))
        q, k, v = (each.view(1, 5, -1, 64).transpose(1, 2) for each in products)
        return *(block_models.halves(each, cos, sin) for each in (q, k)), v

    weights = [x for i, n in enumerate((128, 64, 64)) for x in models.tinygemm_weight(n, seed=i)]
    rewritten(gated, X, *weights[2:])
    rewritten(rotated, X / 8, whole(-1, 1, 5, 32), whole(-1, 1, 5, 32, seed=1), *weights)
    pair, siblings = gpu.launches
    assert (pair.problem.graph.products, siblings.siblings.sizes) == (("gate", "up"), (128, 64, 64))
    assert siblings.problem.graph.head == 64 and all(formats(gpu))


def test_weights_of_two_formats_share_no_launch(gpu):
    def function(x, codes, scale, *int4):
        return models.woq(x, codes, scale) * models.tinygemm(x, *int4)

    rewritten(function, X, *MODELS["int8"][1], *MODELS["int4"][1])
    assert sorted(formats(gpu)) == ["int8", MODELS["int4"][2]]


@pytest.mark.parametrize(("parameters", "is_early"), [((1, 2), True), ((1,), False), ((2,), False)])
def test_codes_load_early_only_if_their_scales_may_too(gpu, parameters, is_early):
    graph = survey.trace(lambda x, *w: models.tinygemm(x.sin(), *w), X, *MODELS["int4"][1]).graph
    early_b.mark_parameters(graph, parameters)
    fusion.fuse(graph)
    (call,) = graph.find_nodes(op="call_function", target=dispatch.FUSED_ONE_OP)
    assert call_spec.loads_b_early(call.args[0]) == is_early


def test_the_two_sides_of_a_comparison_agree(gpu):
    rewritten(models.affine, *models.at("int8 groups", 5)[1])
    gpu.assert_sides_agree(*gpu.subgraphs)


def test_compiled_code_that_has_lost_its_kernel_runs_eagerly(gpu):
    function, inputs = models.at("repeated", 5)
    graph = rewritten(function, *inputs)
    (call,) = graph.graph.find_nodes(op="call_function", target=dispatch.FUSED_ONE_OP)
    dispatch._abandoned.add(call.args[0])
    assert torch.equal(graph(*inputs), function(*inputs)) and len(gpu.launches) == 1


def test_a_recording_is_warmed_and_served_frozen(machine, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tinygemm, "_reads_like_us", lambda *_: True)

    def run():
        torch.compiler.reset()
        function, inputs = models.at("int4", 5)
        with torch._inductor.utils.fresh_cache():
            assert torch.equal(
                torch.compile(function, backend="cutlass")(*inputs), function(*inputs)
            )

    with ct.record(path := tmp_path / "work.csv"):
        run()
    assert [row.quantized for _, row in read_workload(path).rows] == [MODELS["int4"][2]]
    assert command(capsys, "warm", path).status == 0
    machine.ship()
    run()
    assert formats(machine) == [MODELS["int4"][2]]

"""The numerical contract, on the real pass."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._subclasses.fake_tensor import FakeTensorMode

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.graph import rounding
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import fusion, matcher
from tests.contract_cases import Contract
from tests.host.stand_in import ints, rewritten

aten = torch.ops.aten
X, W, V = ints(16, 32), ints(32, 32), ints(32, 32, seed=1)


@pytest.mark.usefixtures("gpu")
class TestThroughInductor(Contract):
    pass


def calls_in(module):
    ours = (dispatch.FUSED_OP, dispatch.FUSED_ONE_OP)
    return [node for node in module.graph.nodes if node.target in ours]


def annotated(function, annotations):
    """Its graph after the pass. Each node that calls one of these operators has its annotation."""
    module = survey.trace(function, X, W, V)
    for target, each in annotations.items():
        nodes = module.graph.find_nodes(op="call_function", target=target)
        for node, annotation in zip(nodes, each, strict=True):
            node.meta["custom"] = annotation
    fusion.fuse(module.graph)
    return module


@pytest.mark.parametrize("side", [{"stream": 1}, {"mempool": 3, "mempool_device": 0}], ids=str)
class TestPlacement:
    def test_a_call_stays_where_its_nodes_were(self, gpu, side):
        marks = {aten.mm.default: [side] * 2, aten.relu.default: [side]}
        module = annotated(lambda x, w, v: (x @ w).relu() @ v, marks)
        assert [call.meta["custom"] for call in calls_in(module)] == [side]

    @pytest.mark.parametrize(
        "function",
        [lambda x, w, v: (x @ w, x @ v), lambda x, w, v: (x @ w).flip(0) * (x @ v).flip(0)],
    )
    def test_products_in_two_places_are_not_joined(self, gpu, side, function):
        assert len(calls_in(annotated(function, {aten.mm.default: [side, side]}))) == 1
        assert not calls_in(annotated(function, {aten.mm.default: [side, {}]}))

    def test_no_epilogue_and_no_input_is_taken_from_another_place(self, gpu, side):
        assert not calls_in(annotated(lambda x, w, v: (x @ w).relu(), {aten.relu.default: [side]}))
        (call,) = calls_in(annotated(lambda x, w, v: x @ w + x.neg(), {aten.neg.default: [side]}))
        assert call.args[1][-1].target is aten.neg.default


@torch.library.custom_op("cutlass_templates_tests::opaque", mutates_args=[])
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def test_no_reader_is_put_off_past_an_opaque_operator(gpu):
    def function(x, w):
        y = x @ w
        return opaque(y), opaque(x), y.relu()

    assert not calls_in(rewritten(function, X, W))


def test_an_input_is_not_computed_again_after_its_source_has_changed(gpu):
    def function(x, w):
        x = x.clone()
        before = x * 2
        aten.copy_.default(x, w[:16])
        return x @ w + before

    assert len(calls_in(rewritten(function, X, W))) == 1


@pytest.mark.parametrize(
    ("after", "is_fused"),
    [
        (torch.nan_to_num, False),
        (lambda y: torch.where(y > 0, y, 0), False),
        (lambda y: y.sign(), False),
        (lambda y: y > 0, False),
        (lambda y: torch.where(y.tanh().T.isnan(), 0, y.tanh().T), False),
        (F.silu, True),
        (F.leaky_relu, True),
    ],
)
def test_what_may_clean_the_rows_past_the_last_group_is_not_fused(after, is_fused):
    inputs = X, ints(2, 32, 32).mT, torch.tensor([4, 10], dtype=torch.int32)
    module = survey.trace(lambda *each: after(torch._grouped_mm(*each)), *inputs)
    assert bool(list(survey.regions(module.graph))) == is_fused


@pytest.mark.parametrize(
    ("after", "epilogue"),
    [
        (lambda y: (y * 1.1).softmax(-1), None),
        (lambda y: (y * 1.1)[:-1].contiguous().float().logsumexp(-1), None),
        (lambda y: (y * 1.1).amax(-1), None),
        (lambda y: y.relu().softmax(-1), "max(acc, 0.0)"),
        (lambda y: (y * 1.1).T.abs().amax(-1), "bf16(acc) * 1.1"),
        (lambda y: F.silu((y * 1.1).flip(0)), "bf16(acc) * 1.1"),
    ],
)
def test_no_rounding_is_added_before_an_exponential_or_a_maximum(gpu, after, epilogue):
    rewritten(lambda x, w: after(x @ w), X, W)
    assert [problem.epilogue for problem in gpu.problems] == [epilogue] * bool(epilogue)


def test_a_product_that_triton_may_fuse_is_rounded_first():
    with FakeTensorMode():
        x, w = (torch.empty(32, 32, dtype=torch.bfloat16, device="cuda") for _ in "xw")
    module = survey.trace(lambda x, w: ((y := x @ w) * 2, y.view(-1).float(), y.sum()), x, w)
    with config.patch(max_autotune_gemm_backends="ATEN,TRITON"):
        rounding.keep_in_templates(module.graph)
    (gemm,) = module.graph.find_nodes(op="call_function", target=aten.mm.default)
    readers = [x for user in gemm.users for x in (user.users if user.target.is_view else [user])]
    kept = [x.target for x in readers if not x.meta.get(rounding.BARRIER)]
    assert (len(readers), kept) == (3, [aten.sum.default])


@pytest.mark.parametrize("collect", [iter, list])
def test_the_work_of_matching_grows_with_the_graph(gpu, monkeypatch, collect):
    def regions_built(count):
        built = []
        with monkeypatch.context() as patch:
            build = matcher.build_region
            patch.setattr(matcher, "build_region", lambda *x: built.append(x) or build(*x))
            weights = [ints(32, 32) for _ in range(count)]
            module = survey.trace(
                lambda x, *ws: sum(collect(F.gelu(x @ w) for w in ws)), X, *weights
            )
            fusion.fuse(module.graph)
        return len(built)

    assert regions_built(96) < 5 * regions_built(24)
    assert sum(entry.count for entry in ct.report() if entry.kernel) > 30

"""Attention whose mask is dropped or shared. The CPU's flash kernel stands in for cuDNN's."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.operator_schemas import normalize_function
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import cutlass_templates as ct
from cutlass_templates.bench.timer import Timing
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.autotune import attention, baseline, benchmark
from cutlass_templates.inductor.graph import masks, nodes
from cutlass_templates.inductor.passes import fusion, row_masks
from cutlass_templates.inductor.report import saved_us
from tests import switches
from tests.attention_models import expanded
from tests.host.stand_in import ints, rewritten
from tests.mask_models import FULL, NEAR_MISSES, as_bias, causal, packed, with_padding

FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
Q, K, V = (ints(2, 2, 7, 16, seed=seed) for seed in range(3))
IS_TOKEN = torch.arange(7) < torch.tensor([[7], [4]])


@pytest.fixture(autouse=True)
def times(gpu, monkeypatch):
    """Ours and the baseline's. Each comparison is added to its `calls`."""

    def measure(timed, sets, **_):
        table["calls"].append((timed, sets))
        return {name: Timing([table[name]]) for name in timed}

    table = {"ours": 6.0, "baseline": 10.0, "calls": []}
    monkeypatch.setattr(nodes, "GROUPED_QUERY_ATTENTIONS", [FLASH])
    monkeypatch.setattr(nodes, "BIASED_ATTENTIONS", {FLASH: BACKWARD})
    monkeypatch.setattr(masks, "BIAS", "attn_mask")
    monkeypatch.setattr(benchmark, "measure", measure)
    monkeypatch.setattr(baseline, "nested_compile", lambda function, *_, **__: function)
    return table


def layers(*builders, **options):
    def function(q, k, v, *rest):
        for mask in builders:
            bias = as_bias(mask(q, k, *rest)).expand(len(q), 1, q.shape[2], -1)
            q = FLASH(q, k, v, attn_mask=bias, **options)[0]
        return q

    return function


def calls(graph):
    """A checkpointed call is the first argument of an operator that keeps the random state."""
    found = []
    for node in graph.nodes:
        call = [node.target, *node.args]
        for at in (i for i, x in enumerate(call) if x is FLASH or x is BACKWARD):
            found.append(
                normalize_function(call[at], call[at + 1 :], node.kwargs, None, None, True)
            )
    return [each.kwargs for each in found]


def forms(graph):
    """Whether each call has a bias, and its `is_causal`."""
    return [(x["attn_mask"] is not None, x["is_causal"]) for x in calls(graph)]


def test_each_layer_gets_the_form_of_its_own_mask(times):
    function = layers(packed, FULL["compared"], NEAR_MISSES["one ahead"], packed)
    graph = rewritten(function, Q, K, V)
    assert forms(graph.graph) == [(False, True), (False, False), (True, False), (False, True)]
    assert "cumsum" not in graph.code
    assert (len(times["calls"]), saved_us(ct.report())) == (2, 12.0)
    assert "without a mask that is_causal=True replaces" in str(ct.report())


def test_a_causal_call_stays_causal_without_its_mask():
    graph = rewritten(layers(FULL["compared"], is_causal=True), Q, K, V)
    assert forms(graph.graph) == [(False, True)]


def test_both_sides_are_timed_on_the_mask_itself(times):
    rewritten(layers(causal), Q, K, V)
    ((timed, sets),) = times["calls"]
    assert torch.equal(sets[-1][0] == 0, causal(Q, K))
    torch.testing.assert_close(timed["ours"](*sets[-1]), timed["baseline"](*sets[-1]))


def test_the_repeats_of_k_and_v_go_too_and_the_savings_add_up():
    def function(q, k, v):
        return layers(causal)(q, expanded(k, 3), expanded(v, 3))

    graph = rewritten(function, ints(2, 6, 7, 16), K, V)
    (call,) = calls(graph.graph)
    assert (forms(graph.graph), nodes.value(call["key"]).shape[1]) == ([(False, True)], 2)
    assert (len(ct.report()), saved_us(ct.report())) == (2, 8.0)


def test_a_mask_that_is_faster_stays_and_is_shared(times):
    times["ours"] = 11.0
    first, second = calls(rewritten(layers(causal, causal), Q, K, V).graph)
    assert first["attn_mask"] is second["attn_mask"] is not None and not first["is_causal"]
    assert "no faster" in str(ct.report()) and not saved_us(ct.report())


def test_a_kernel_with_another_diagonal_is_found_out(monkeypatch):
    def function(self, side, device, real=attention.Subgraph.function):
        run = real(self, side, device)
        return run if side == "before" else lambda *x: run(*x[:2], *(y.flip(2) for y in x[2:]))

    monkeypatch.setattr(attention.Subgraph, "function", function)
    assert forms(rewritten(layers(causal), Q, K, V).graph) == [(True, False)]
    assert "another result" in str(ct.report())


def test_dropout_keeps_its_mask():
    graph = survey.trace(layers(causal), Q, K, V).graph
    (node,) = graph.find_nodes(op="call_function", target=FLASH)
    node.args = (*node.args, 0.1)  # the CPU's kernel refuses it
    fusion.fuse(graph)
    assert forms(graph) == [(True, False)] and "dropout" in str(ct.report())


@pytest.mark.parametrize("switch", [switches.deterministic, switches.without_split_k])
def test_a_fixed_order_keeps_the_mask(switch):
    with switch():
        assert forms(rewritten(layers(causal), Q, K, V).graph) == [(True, False)]
    assert "order of sums" in str(ct.report())


def test_nothing_is_timed_when_frozen(times, setting):
    setting("FROZEN", 1)
    assert forms(rewritten(layers(causal), Q, K, V).graph) == [(False, True)]
    assert not times["calls"]


def test_only_equal_biases_are_shared():
    def softer(q, k, is_token):
        return as_bias(with_padding(q, k, is_token), hidden=-1.0)

    def reversed_(q, k, is_token):
        return with_padding(q, k, is_token.flip(0))

    function = layers(with_padding, softer, reversed_, with_padding, softer)
    biases = [x["attn_mask"] for x in calls(rewritten(function, Q, K, V, IS_TOKEN).graph)]
    assert [*map(biases.index, biases)] == [0, 1, 2, 0, 1]
    assert not ct.report()


def test_a_bias_larger_than_q_k_and_v_is_not_kept_between_layers():
    q, is_token = ints(2, 1, 64, 8), torch.ones(2, 64, dtype=torch.bool)
    graph = rewritten(layers(with_padding, with_padding), q, q * 2, -q, is_token)
    assert len({x["attn_mask"] for x in calls(graph.graph)}) == 2


class Noting(CustomGraphPass):
    def __init__(self):
        self.graphs = []

    def __call__(self, graph):
        self.graphs.append(graph)

    def uuid(self):
        return "noting"


def test_forward_backward_and_a_checkpoint_lose_the_mask_together(times):
    def function(*inputs):
        layer = layers(packed)
        return checkpoint(layer, layer(*inputs), *inputs[1:], use_reentrant=False)

    def step(run):
        inputs = [ints(2, 2, 7, 16, seed=seed).requires_grad_() for seed in range(3)]
        result = run(*inputs)
        return result, *torch.autograd.grad(result, inputs, ints(*result.shape))

    joint, parts = Noting(), Noting()
    options = {"joint_custom_post_pass": joint, "post_grad_custom_post_pass": parts}
    compiled = torch.compile(function, backend="cutlass", options=options)
    for found, expected in zip(step(compiled), step(function), strict=True):
        torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
    forward, backward = map(forms, parts.graphs)
    assert (len(joint.graphs), forward, backward) == (1, [(False, True)] * 2, [(False, True)] * 3)
    ((timed, sets),) = times["calls"]
    assert (len(timed["ours"](*sets[0])), saved_us(ct.report())) == (4, 8.0)


def without_row_masks(function, *inputs):
    """The result after the pass on Dynamo's graph, which then runs in eager."""

    def backend(module, _inputs):
        row_masks.move_to_results(module)
        return module

    return torch.compile(function, backend=backend)(*inputs)


def by_rows(q, k, v, is_token, **options):
    mask = is_token[:, None, :, None].expand(-1, 1, -1, k.shape[2])
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, **options).view(4, 7, 16)


def test_a_mask_of_whole_rows_is_applied_to_the_result():
    def attend(*inputs):
        return by_rows(*inputs, scale=0.5)

    inputs = [x.clone().requires_grad_() for x in (Q, K, V)]
    found, expected = without_row_masks(attend, *inputs, IS_TOKEN), attend(*inputs, IS_TOKEN)
    assert "MaskedFill" in found.grad_fn.next_functions[0][0].name()
    assert not found[2:, 4:].any() and saved_us(ct.report()) == 4.0
    ours, theirs = (
        [x, *torch.autograd.grad(x, inputs, V.flatten(0, 1))] for x in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)


def pinned(*inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return by_rows(*inputs)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (pinned, "chooses its kernel"),
        (lambda *x: by_rows(*x, dropout_p=0.5), "dropout"),
        (lambda q, k, v, at: by_rows(q.float(), k.float(), v.float(), at), "16-bit"),
        (lambda q, k, v, at: F.scaled_dot_product_attention(q, k, v, with_padding(q, k, at)), None),
    ],
)
def test_other_calls_keep_their_masks(function, reason):
    without_row_masks(function, Q, K, V, IS_TOKEN)
    assert [reason in entry.notes[0] for entry in ct.report()] == [True] * bool(reason)

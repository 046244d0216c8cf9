"""Attention on K and V that a model has repeated. The CPU's flash kernel stands in for cuDNN's."""

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.timer import Timing
from cutlass_templates.inductor.autotune import attention, benchmark
from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.report import saved_us
from tests.attention_models import OTHER_COPIES, REPEATS
from tests.host.stand_in import ints, rewritten

FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
Q, K, V = ints(2, 6, 5, 16), ints(2, 2, 7, 16), ints(2, 2, 7, 16, seed=1)


@pytest.fixture
def times(gpu, monkeypatch):
    """Ours and the baseline's. Each comparison is added to its `calls`."""

    def measure(timed, sets, **_):
        table["calls"].append(timed)
        return {name: Timing([table[name]]) for name in timed}

    table = {"ours": 6.0, "baseline": 10.0, "calls": []}
    monkeypatch.setattr(nodes, "GROUPED_QUERY_ATTENTIONS", [FLASH])
    monkeypatch.setattr(benchmark, "measure", measure)
    return table


def attend(repeat, **options):
    return lambda q, k, v: FLASH(q, repeat(k, 3), repeat(v, 3), **options)[0]


def heads_of_k(graph):
    return [nodes.value(x.args[1]).shape[1] for x in graph.graph.nodes if x.target is FLASH]


@pytest.mark.parametrize("name", REPEATS)
def test_attention_reads_the_originals(times, name):
    graph = rewritten(attend(REPEATS[name]), Q, K, V)
    assert heads_of_k(graph) == [2] and "clone" not in graph.code
    assert saved_us(ct.report()) == 4.0
    assert "without the copies that repeat K and V" in str(ct.report())
    assert not any(entry.kernel for entry in ct.report())


@pytest.mark.parametrize("name", OTHER_COPIES)
def test_a_copy_in_another_order_stays(times, name):
    assert heads_of_k(rewritten(attend(OTHER_COPIES[name]), Q, K, V)) == [6]


def test_k_and_v_may_be_one_tensor(times):
    def function(q, k):
        repeated = REPEATS["expand"](k, 3)
        return FLASH(q, repeated, repeated)[0]

    assert heads_of_k(rewritten(function, Q, K)) == [2]


def test_a_cast_of_the_copy_becomes_one_of_the_original(times):
    function = attend(lambda x, count: REPEATS["expand"](x, count).bfloat16())
    assert heads_of_k(rewritten(function, Q, K.float(), V.float())) == [2]


def test_layers_that_are_alike_are_timed_once(times):
    layer = attend(REPEATS["expand"], attn_mask=None, scale=0.1)
    graph = rewritten(lambda q, k, v: [layer(q, k, v), layer(q, v, k)], Q, K, V)
    assert (heads_of_k(graph), len(times["calls"]), saved_us(ct.report())) == ([2, 2], 1, 8.0)


def test_the_copies_stay_if_that_is_faster(times):
    times["ours"] = 11.0
    assert heads_of_k(rewritten(attend(REPEATS["expand"]), Q, K, V)) == [6]
    assert "no faster" in str(ct.report()) and not saved_us(ct.report())


def test_a_copy_that_backward_needs_stays(times):
    def function(q, k, v):
        k, v = (REPEATS["expand"](x, 3) for x in (k, v))
        return FLASH(q, k, v)[0], k

    assert heads_of_k(rewritten(function, Q, K, V)) == [6]
    assert "something else reads" in str(ct.report())


def test_rows_that_only_the_copy_aligns_stay(times):
    layer = attend(lambda x, count: REPEATS["expand"](x[..., 1:17], count))
    assert heads_of_k(rewritten(layer, Q, ints(2, 2, 7, 24), ints(2, 2, 7, 24))) == [6]
    assert "aligned" in str(ct.report())


def spoil(monkeypatch, change):
    """Attention with no repeats then reads `change(k, v)`."""

    def function(self, side, device, real=attention.Subgraph.function):
        run = real(self, side, device)
        return run if side == "before" else lambda k, v, *rest: run(*change(k, v), *rest)

    monkeypatch.setattr(attention.Subgraph, "function", function)


def test_a_kernel_that_pairs_the_heads_otherwise_is_found_out(times, monkeypatch):
    spoil(monkeypatch, lambda k, v: (k.flip(1), v.flip(1)))
    assert heads_of_k(rewritten(attend(REPEATS["expand"]), Q, K, V)) == [6]
    assert "another result" in str(ct.report())


@pytest.mark.parametrize("is_training", [False, True])
def test_only_inference_may_differ_in_its_last_bits(times, monkeypatch, is_training):
    def scaled(gain, *inputs):
        return attend(REPEATS["expand"])(*inputs) * gain

    spoil(monkeypatch, lambda k, v: (k, v * 1.005))
    torch.compile(scaled, backend="cutlass")(ints(16).requires_grad_(is_training), Q, K, V)
    (entry,) = ct.report()
    assert ("another result" in str(entry), bool(entry.dropped)) == (is_training, not is_training)


def test_nothing_is_timed_when_frozen(times, setting):
    setting("FROZEN", 1)
    assert heads_of_k(rewritten(attend(REPEATS["expand"]), Q, K, V)) == [2]
    assert not times["calls"]


def test_a_cache_that_is_written_first_and_grows(times):
    def step(q, keys, values, position, new):
        keys.index_copy_(2, position, new)
        return attend(REPEATS["expand"])(q, keys, values)

    compiled = torch.compile(step, backend="cutlass")
    for length in (7, 9, 12):
        inputs = [Q, ints(2, 2, length, 16), ints(2, 2, length, 16, seed=1), torch.tensor([3])]
        inputs.append(ints(2, 2, 1, 16))
        own = [each.clone() for each in inputs]
        torch.testing.assert_close(compiled(*own), step(*inputs))
        assert torch.equal(own[1], inputs[1])
    assert sum(entry.count for entry in ct.report() if entry.dropped) == 2

"""The piece of the user's graph in which a rewrite is timed."""

import re

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.bench.timer import Timing
from cutlass_templates.inductor.autotune import benchmark, contenders
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.passes import residual
from tests import narrow_models
from tests.host.stand_in import ints, rewritten

CPU = torch.device("cpu")
#: The stand-in replaces it.
RUN = benchmark.run
X, W, R, GAIN = ints(2, 8, 32), ints(32, 32), ints(2, 8, 32, seed=1), ints(32)


def norm(x, gain):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).bfloat16() * gain


def layer(x, w, gain):
    return F.linear(norm(x, gain), w) + x


def quantised(y):
    return (y / (y.abs().amax(-1, keepdim=True) + 1)).to(torch.float8_e4m3fn).float()


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def operators(subgraph, side):
    """Those of ATen that are no views."""
    targets = (each.target for each in subgraph._needed(side).values())
    return {x.overloadpacket.__name__ for x in targets if not getattr(x, "is_view", True)}


def test_a_norm_that_would_add_the_residual_is_timed_on_both_sides(gpu):
    rewritten(lambda x, w, r, gain: norm(F.linear(x, w) + r, gain) @ w, X, W, R, GAIN)
    (subgraph,) = gpu.subgraphs
    assert {"mm", "rsqrt"} <= operators(subgraph, "before")
    assert {"mm", "rsqrt"} & operators(subgraph, "after") == {"rsqrt"}
    assert subgraph.text.count("aten.mm") == 1


def test_kernels_that_are_the_same_on_both_sides_are_left_out(gpu):
    def function(x, q, k, gain):
        x = norm(x, gain)
        return norm(F.linear(x, q), gain), norm(F.linear(x, k), gain)

    rewritten(function, X, W, ints(32, 32, seed=1), GAIN)
    (subgraph,) = gpu.subgraphs
    assert (operators(subgraph, "before"), subgraph.needs_inductor) == ({"mm"}, False)


def test_a_weight_that_triton_could_convert_as_it_loads_counts_against_us(gpu):
    rewritten(lambda x, w: F.linear(x, w.bfloat16()).relu(), X, W.to(torch.int16))
    assert operators(gpu.subgraphs[0], "after") == {"convert_element_type"}


def test_a_matrix_that_only_we_need_in_memory_counts_against_us(gpu):
    def function(x, w, r, gain):
        shared = r.sin().floor()
        return norm(shared, gain), F.linear(x, w) * shared

    rewritten(function, X, W, R, GAIN)
    (subgraph,) = gpu.subgraphs
    assert {"floor", "rsqrt"} <= operators(subgraph, "after") & operators(subgraph, "before")
    assert [len(each) for each in subgraph._parsed.outputs.values()] == [2, 2]


def test_weights_keep_the_products_near_one(gpu):
    rewritten(lambda x, w: F.linear(x, w) * -1, X, W)
    inputs = contenders.subgraph_inputs(gpu.subgraphs[0], CPU)
    assert 0.8 < gpu.subgraphs[0].function("before", CPU)(*inputs)[0].std() < 1.2


def test_it_ends_where_another_gemm_comes_between(gpu, monkeypatch):
    def function(x, w, gain):
        for _ in range(6):
            x = layer(x, w, gain)
        return x

    monkeypatch.setattr(residual, "MAX_SMALL_VALUES", 0)  # so that it rounds as eager does
    rewritten(function, X, W, GAIN)
    assert len(gpu.launches) == 6
    assert {each.text.count("aten.mm") for each in gpu.subgraphs} == {1}
    assert len(gpu.subgraphs) <= 3  # the first layer, those between, and the last


def test_a_neighbour_past_a_random_draw_is_left_out(gpu):
    def function(x, w, gain):
        y = F.linear(x, w).relu()
        return torch.ops.aten.bernoulli.p(x, 1.0), norm(y, gain)

    rewritten(function, X, W, GAIN)
    assert "rsqrt" not in gpu.subgraphs[0].text


def pair_after_a_cat(x, gate, up):
    x = torch.cat([x[..., 8:].relu(), x[..., :8]], -1)
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


MODELS = {
    "pair": (pair_after_a_cat, X, W, ints(32, 32, seed=1)),
    "norm": (lambda x, w, r, gain: norm(F.linear(x, w) + r, gain), X, W, R, GAIN),
    "quantised": (lambda x, w: quantised(F.linear(x, w).relu()), X, W),
    "stacked": (lambda x, w: (y := F.linear(x, w), swiglu(y).cumsum(0)), X, W),
    "siblings": (lambda x, q, k: (x @ q).relu().flip(0) + (x @ k).relu().flip(1), X, W, W.clone()),
    "softmax": (lambda x, w: (x @ w).relu().masked_fill(x < 0, -torch.inf).tanh().var(-1), X, W),
    "grouped": (narrow_models.MODELS["experts"][0], *narrow_models.MODELS["experts"][1]),
}


@pytest.mark.parametrize("name", MODELS)
def test_both_sides_compute_the_same_from_the_text_alone(gpu, name):
    rewritten(*MODELS[name])
    gpu.assert_sides_agree(gpu.subgraphs[0])


def test_offsets_are_valid_even_if_the_model_computes_them(gpu):
    a, b, offsets = narrow_models.MODELS["grouped"][1]
    rewritten(lambda a, b, x: torch._grouped_mm(a, b, x.int()), a, b, offsets.long())
    *_, made = contenders.subgraph_inputs(gpu.subgraphs[0], CPU)
    assert (made.tolist() == sorted(made.tolist()), int(made[-1])) == (True, len(a))


def test_each_subgraph_has_an_outcome_of_its_own(gpu, monkeypatch):
    rewritten(lambda x, w, gain: layer(layer(x, w, gain), w, gain), X, W, GAIN)
    task = gpu.subgraphs[0].calls[0][0]
    ours, outcomes = (
        task.template(CPU).generate(),
        [benchmark.Outcome(x, 9.0, 0.5) for x in (1.0, 2.0)],
    )
    left = iter(outcomes)
    monkeypatch.setattr(benchmark, "_measure", lambda *_: next(left))
    found = [RUN(task, ours, benchmark.Against.INDUCTOR, CPU, x) for x in gpu.subgraphs * 2]
    assert found == outcomes * 2


@pytest.mark.parametrize(("ours_us", "is_won"), [(9.4, True), (9.6, False), (10.1, False)])
def test_a_win_must_be_wider_than_the_spread(ours_us, is_won):
    outcome = benchmark.Outcome.of(Timing([ours_us] * 3), Timing([9.5, 10.0, 10.5]))
    assert (outcome.spread_us, outcome.is_won) == (0.5, is_won)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (r"aten\.relu\.default", "aten.from_file.default", "not allowed"),
        (r"aten\.relu\.default", "aten.relu_.default", "not allowed"),
        (r"aten\.relu\.default", "aten.as_strided.default", "not allowed"),
        (r"aten\.relu\.default", "load_library", "not allowed"),
        (r"torch\.bfloat16", "torch.load", "not allowed"),
        (r"before\(\w+", "before(print(1)", "not allowed"),
        (r"before\(\w+", "before(v99", "not allowed"),
        (r"; after.*", "", "cut short"),
        (r"\)$", "", "never closed"),
    ],
)
def test_damaged_text_is_refused_with_its_cause(gpu, old, new, cause):
    rewritten(lambda x, w: F.linear(x, w).relu(), X, W)
    text, count = re.subn(old, new, gpu.subgraphs[0].text, count=1)
    with pytest.raises(ct.InvalidInputError, match=f"subgraph is damaged.*{cause}"):
        assert count and Subgraph(text).calls

"""What is proved of a mask, beside what the mask is when it is computed."""

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from cutlass_templates.inductor.graph import masks
from cutlass_templates.inductor.graph.masks import Mask
from tests import mask_models
from tests.mask_models import CAUSAL, FULL, NEAR_MISSES, as_bias, columns, rows


def operands(queries, keys):
    return torch.empty(2, 1, queries, 1), torch.empty(2, 1, keys, 1)


def proved(mask, queries, keys, *rest, mode="fake"):
    tracer = make_fx(lambda *inputs: as_bias(mask(*inputs)), select_decomp_table(), mode)
    graph = tracer(*operands(queries, keys), *rest).graph
    sizes = [x.meta["val"].shape[2] for x in graph.find_nodes(op="placeholder")[:2]]
    return masks.proved(graph.output_node().args[0], *sizes)


def computed(mask, queries, keys):
    bias = as_bias(mask(*operands(queries, keys))).expand(2, 1, queries, keys)
    is_past = torch.ones(queries, keys, dtype=torch.bool).tril()
    if (bias == 0).all():
        return Mask.FULL
    return Mask.CAUSAL if torch.where(is_past, bias == 0, bias <= -65504).all() else None


@pytest.mark.parametrize(
    ("expected", "name"),
    [*((Mask.CAUSAL, x) for x in CAUSAL), *((Mask.FULL, x) for x in FULL)],
)
def test_each_spelling_is_proved_for_any_length(expected, name):
    mask = (CAUSAL if expected is Mask.CAUSAL else FULL)[name]
    assert proved(mask, 11, 11, mode="symbolic") is expected
    assert {computed(mask, n, n) for n in (2, 11, 300)} == {expected}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not(name):
    assert computed(NEAR_MISSES[name], 300, 300) is None
    assert proved(NEAR_MISSES[name], 300, 300) is None


@pytest.mark.parametrize("name", ["window", "wraps around", "rounded"])
def test_a_mask_that_is_causal_only_for_few_tokens_has_no_proof_for_any_number(name):
    assert computed(NEAR_MISSES[name], 11, 11) is Mask.CAUSAL
    assert proved(NEAR_MISSES[name], 11, 11, mode="symbolic") is None


@pytest.mark.parametrize(("tokens", "expected"), [(64, Mask.CAUSAL), (65, None)])
def test_a_window_is_causal_while_it_holds_every_token(tokens, expected):
    window = NEAR_MISSES["window"]
    assert proved(window, tokens, tokens) is computed(window, tokens, tokens) is expected


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (5, 1), (2, 5), (5, 2)])
@pytest.mark.parametrize("offset", [0, 1, 3])
def test_only_the_top_left_diagonal_is_causal(queries, keys, offset):
    def mask(q, k):
        return columns(k) <= rows(q) + offset

    assert proved(mask, queries, keys) is computed(mask, queries, keys)


def test_two_symbolic_lengths_have_no_common_diagonal():
    def bottom_right(q, k):
        return columns(k) <= rows(q) + k.shape[2] - q.shape[2]

    assert proved(CAUSAL["aligned"], 5, 7, mode="symbolic") is Mask.CAUSAL
    assert proved(bottom_right, 5, 7, mode="symbolic") is None
    assert proved(bottom_right, 1, 7, mode="symbolic") is Mask.FULL


def test_the_values_of_an_input_prove_nothing():
    assert proved(mask_models.with_padding, 5, 5, torch.ones(2, 5, dtype=torch.bool)) is None
    assert proved(lambda q, k, at: columns(k) <= rows(q) + at, 5, 5, torch.tensor(0)) is None

"""`ct.linear_cross_entropy`, with torch standing in for the kernel."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor.loss import call, head
from tests.loss_models import assert_as_precise, by_torch, directly, inputs, precise, step


@pytest.fixture(autouse=True)
def _small(gpu, monkeypatch):
    """Chunks have 128 tokens."""
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)
    call._spec.cache_clear()


def check(values, **options):
    theirs = by_torch(**options)
    found = step(directly(**options), *values)
    assert_as_precise(found, step(theirs, *values), precise(theirs, *values))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("top", [0.0, 10.0, 25.0])
def test_as_precise_as_torch(reduction, softcap, top, gpu):
    check(inputs(vocabulary=203, shape=(2, 128), top=top), reduction=reduction, softcap=softcap)
    assert gpu.launches


@pytest.mark.parametrize("offset", [-200.0, 0.0, 200.0])
@pytest.mark.parametrize("size", [1, 40])
def test_logits_of_any_size(offset, size, gpu):
    """Only a loss of over 60 takes the second GEMM."""
    x, w, b, labels = inputs()
    x, b = (each.detach().requires_grad_() for each in (x * size, b + offset))
    check([x, w, b, labels])
    flags = [x for each in gpu.values for x in each if x.dtype == torch.bool]
    assert flags == [True, size > 1]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("column", [0, 199])
def test_values_that_are_not_finite(value, column):
    x, w, b, labels = inputs()
    b.data[column] = value
    found = ct.linear_cross_entropy(x, w, labels, b, reduction="none")
    logits = F.linear(x, w, b).float().transpose(1, 2)
    expected = F.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(found, expected, equal_nan=True, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_tokens(reduction):
    values = inputs(shape=(2, 0))
    found, expected = (step(x(reduction=reduction), *values) for x in (directly, by_torch))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("top", [0.0, 25.0])
def test_with_no_bias_a_chunks_gemm_waits_for_backward(top, gpu):
    x, w, _, labels = inputs(vocabulary=203, shape=(3, 128), top=top)
    check([x, w, torch.zeros(203).bfloat16(), labels])
    assert gpu.problems[-1].outputs[0].dtype.name == "bf16"


@pytest.mark.parametrize("tokens", [20, 100])
def test_backward_twice_and_no_second_derivative(tokens):
    x, w, _, labels = inputs(shape=(3, tokens))
    loss = ct.linear_cross_entropy(x, w, labels)
    first, second = (torch.autograd.grad(3 * loss, (x, w), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    with pytest.raises(ct.CantImplementError, match="second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_it_compiles_with_no_graph_break(gpu):
    compiled = torch.compile(directly(softcap=30.0), backend="aot_eager", fullgraph=True)
    for tokens in (20, 30):
        values = inputs(shape=(3, tokens))
        assert all(map(torch.equal, step(compiled, *values), step(directly(softcap=30.0), *values)))
    assert len(gpu.launches) == 12


def test_another_type_runs_in_torch_with_a_warning(gpu, logged):
    *floats, labels = inputs()
    values = [*(x.detach().float().requires_grad_() for x in floats), labels]
    torch.testing.assert_close(step(directly(), *values), step(by_torch(), *values))
    assert not gpu.launches and "not computed in bf16" in logged.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": torch.full((3, 20), 200)}, "target holds 200, which is neither from 0 to 199"),
        ({"target": torch.full((3, 20), -1)}, "target holds -1"),
        ({"target": torch.zeros(3, 20)}, "int64"),
        ({"target": torch.zeros(60, dtype=torch.int64)}, r"target must be \(3, 20\), not \(60,\)"),
        ({"target": [1, 2]}, "target must be a tensor"),
        ({"weight": torch.zeros(64, 200).bfloat16()}, r"weight must be \(64, 64\)"),
        ({"weight": torch.zeros(200, 64)}, "one floating type"),
        ({"weight": torch.zeros(64)}, r"weight \(vocabulary, width\)"),
        ({"bias": torch.zeros(3).bfloat16()}, r"bias must be \(200,\)"),
        ({"reduction": "avg"}, "reduction must be"),
        ({"ignore_index": None}, "ignore_index must be"),
        ({"softcap": 0}, "softcap must be"),
    ],
)
def test_bad_input(change, message):
    given = dict(zip(("x", "weight", "bias", "target"), inputs(), strict=True))
    with pytest.raises(ct.InvalidInputError, match=message):
        ct.linear_cross_entropy(**given | change)

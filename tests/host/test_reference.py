"""The tuner's check, which works a block at a time and keeps no copy of a result."""

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench import fingerprint as module
from cutlass_templates.bench.fingerprint import fingerprint
from cutlass_templates.bench.library_calls import LibraryCalls
from cutlass_templates.bench.reference import Reference

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr(Reference, "_block_values", 200)
    monkeypatch.setattr(module, "_SLICE_WORDS", 16)


def test_a_fingerprint_changes_with_each_bit_each_pair_of_signs_and_each_swap():
    data = torch.arange(135, dtype=torch.uint8)
    changed = [data]
    for bit in range(8 * len(data)):
        changed.append(data.clone())
        changed[-1][bit // 8] ^= 1 << bit % 8
    for word in range(0, 124, 4):
        changed += [data.clone(), data.clone()]
        changed[-2][[word + 3, word + 11]] ^= 128
        changed[-1][word : word + 8] = data[word : word + 8].roll(4)
    assert len({fingerprint([each]) for each in changed}) == len(changed)
    assert fingerprint([data.clone()]) == fingerprint([data])


def right_results(reference):
    a, b = (each.float() for each in reference.inputs)
    return [(a @ b).bfloat16(), (a @ b).sum(-1)]


@pytest.mark.parametrize("place", [(0, 0, 0), (1, 17, 5), (2, 29, 39)])
def test_a_wrong_value_is_named_in_any_block_also_after_a_right_result(place):
    reference = Reference(ct.GemmProblem(30, 40, 16, batch=3, epilogue="acc, sum(acc, n)"), CPU)
    outs = right_results(reference)
    assert reference.mismatch(outs) is None
    outs[0][place] = 99
    assert f"in 1 of 3600 values: out[0]{list(place)} is 99, not" in reference.mismatch(outs)


def test_bits_that_have_passed_need_no_product_but_their_reductions_are_checked(monkeypatch):
    reference = Reference(ct.GemmProblem(30, 40, 16, epilogue="acc, sum(acc, n)"), CPU)
    outs = right_results(reference)
    assert reference.mismatch(outs) is None
    monkeypatch.delattr(Reference, "ranges")
    assert reference.mismatch(outs) is None
    outs[1][7] = 99
    assert "out[1][7] is 99" in reference.mismatch(outs)


def test_bits_that_have_failed_fail_again():
    reference = Reference(ct.GemmProblem(30, 40, 16), CPU)
    assert all(reference.mismatch(reference.poisoned_outputs()) for _ in range(2))


def test_released_inputs_are_drawn_again_the_same():
    reference = Reference(ct.GemmProblem(30, 40, 16), CPU)
    before = reference.inputs
    reference.release()
    assert reference.inputs is not before
    torch.testing.assert_close(reference.inputs, before, rtol=0, atol=0)


def test_rows_of_no_group_must_stay_unwritten():
    problem = ct.GemmProblem(30, 40, 16, batch=2, grouped=True)
    inputs = [*Reference(problem, CPU).inputs[:2], torch.tensor([7, 22], dtype=torch.int32)]
    reference = Reference(problem, CPU, inputs)
    (out,) = reference.poisoned_outputs()
    out[:22] = LibraryCalls(problem)(*inputs)[0][:22]
    assert reference.mismatch([out]) is None
    out[25, 3] = 0
    assert "out[25, 3] is 0" in reference.mismatch([out])

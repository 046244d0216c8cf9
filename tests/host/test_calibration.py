"""The time that our kernel gets among Inductor's choices."""

import pytest
import torch
from torch._inductor.select_algorithm import ExternKernelCaller, TritonTemplateCaller

from cutlass_templates.inductor.autotune import calibration, choices
from cutlass_templates.inductor.autotune.outcome import Outcome
from cutlass_templates.runtime import driver
from cutlass_templates.spec.device import named_device

AGAINST_CUBLAS, AGAINST_TRITON = Outcome(9.0, 10.0), Outcome(8.0, 10.0)


def our_ms(cublas_ms, triton_ms):
    rows = [object.__new__(kind) for kind in (ExternKernelCaller, TritonTemplateCaller)]
    for row, ms in zip(rows, (cublas_ms, triton_ms), strict=True):
        row.name, row.benchmark = "row", lambda *inputs, out, ms=ms: ms
    (stock := calibration.BaselineChoices(AGAINST_CUBLAS)).watch(rows)
    assert [row.benchmark(out=None) for row in rows] == [cublas_ms, triton_ms]
    return stock.our_ms("ours", None, [])


@pytest.mark.parametrize(
    ("triton_ms", "frozen", "expected_ms"), [(3.0, 0, 1.8), (1.0, 0, 0.8), (1.0, 1, 1.8)]
)
def test_it_is_scaled_from_the_best_choice(triton_ms, frozen, expected_ms, setting, monkeypatch):
    setting("FROZEN", frozen)
    monkeypatch.setattr(calibration, "_time_beside", lambda *_: AGAINST_TRITON)
    assert our_ms(2.0, triton_ms) == pytest.approx(expected_ms)


def test_the_comparison_with_cublas_stands_in_for_one_that_fails(setting, monkeypatch, logged):
    setting("STRICT", 0)
    monkeypatch.setattr(calibration, "_time_beside", lambda *_: 1 / 0)
    assert our_ms(2.0, 1.0) == pytest.approx(1.8)
    assert "ZeroDivisionError" in logged.text


def test_copies_keep_a_view_within_its_base(monkeypatch):
    monkeypatch.setattr(driver, "describe", lambda _: named_device("h100"))
    base = torch.arange(24.0).view(4, 6)
    copies = calibration._cold_copies([base[1:].T, base])
    assert len({whole.data_ptr() for _, whole in copies}) == len(copies) > 1
    for view, whole in copies:
        assert torch.equal(view, base[1:].T)
        assert view.data_ptr() == whole[1:].data_ptr()


def test_our_choice_is_timed_after_choices_that_were_added_later():
    ours, triton = object.__new__(choices._Choice), object.__new__(TritonTemplateCaller)
    ours.others, triton.benchmark = calibration.BaselineChoices(None), lambda out: 2.0
    assert choices._with_ours_last([ours, triton]) == [triton, ours]
    triton.benchmark(out=None)
    assert ours.others._best.choice is triton

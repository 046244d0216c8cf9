"""Convolutions that are GEMMs."""

import pytest
import torch

import cutlass_templates as ct
from tests.convolution_models import MODELS
from tests.gpu.helpers import assert_exact, our_launches


@pytest.mark.parametrize("name", MODELS)
def test_each_is_one_exact_launch(setting, name):
    setting("FORCE", 1)
    function, inputs, *_ = MODELS[name]
    compiled, own = torch.compile(function, backend="cutlass"), [x.cuda() for x in inputs]
    assert_exact(compiled(*own).cpu(), function(*(each.double() for each in inputs)))
    assert compiled(*own).squeeze().stride() == function(*own).squeeze().stride()
    assert our_launches(lambda: compiled(*own)) == 1


@pytest.mark.parametrize("name", ["as tokens", "bottleneck"])
def test_it_is_timed_against_cudnn_and_serves_another_batch(name):
    function, inputs, *_ = MODELS[name]
    compiled = torch.compile(function, backend="cutlass")
    for copies in (1, 20, 70):
        own = [torch.cat([x] * copies) if x.dim() == 4 and len(x) == 2 else x for x in inputs]
        found = compiled(*(each.cuda() for each in own))
        assert_exact(found.cpu(), function(*(each.double() for each in own)))
    assert all(entry.stock_us or "baseline" in entry.notes[0] for entry in ct.report())
    assert sum(entry.count for entry in ct.report()) == 2

"""`ct.compare`, from end to end."""

import copy
import gc

import pytest
import torch
from torch import nn

import cutlass_templates as ct
from cutlass_templates.comparison.memory import peak_bytes
from cutlass_templates.comparison.subject import Subject
from cutlass_templates.runtime import program


@pytest.fixture(autouse=True)
def _quickly(setting):
    setting("FORCE", 1)
    with torch._inductor.config.patch(max_autotune_gemm_backends="ATEN"):
        yield


def mlp(*middle):
    layers = nn.Linear(256, 512), nn.GELU(), *middle, nn.Linear(512, 256)
    return nn.Sequential(*layers).cuda().bfloat16(), torch.randn(512, 256, device="cuda").bfloat16()


def test_a_forward_pass():
    model, x = mlp()
    result = ct.compare(model.eval(), x)
    assert list(result.runs) == ["eager", "torch.compile", "max-autotune", "cutlass"]
    for run in result.runs.values():
        assert 1e-4 < run.error < 1e-2
        assert min(run.time_us, run.first_call_s) > 0
        assert (run.gradient_error, run.peak_bytes >= x.nbytes) == (None, True)
    assert [kind for kind, us in result.breakdown_us.items() if us] == ["our kernels"]
    assert sum(entry.count for entry in result.report if entry.kernel) == 2
    assert "timed as CUDA graphs" in str(result)


def test_a_training_step_with_draws_changes_nothing():
    model, x = mlp(nn.Dropout(0.1), nn.BatchNorm1d(512))
    state, random_state = copy.deepcopy(model.state_dict()), torch.cuda.get_rng_state()
    result = ct.compare(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert all(each.grad is None for each in model.parameters())
    assert (result.is_training, result.runs["eager"].error) == (True, None)
    assert result.runs["cutlass"].gradient_error < 0.05
    assert "timed as CUDA graphs" in str(result)


@pytest.mark.parametrize("leaves_garbage", [False, True])
def test_the_peak_has_a_steps_gradients_whatever_the_last_step_left(leaves_garbage):
    model = nn.Linear(2048, 2048, bias=False).cuda()
    subject = Subject(model, (torch.randn(1, 2048, device="cuda"),), {})
    plain = subject.step()

    def with_garbage():
        gc.collect()
        cycle = [plain()]
        cycle.append(cycle)

    step = with_garbage if leaves_garbage else plain
    for _ in range(2 if leaves_garbage else 20):
        step()
        assert 1 <= peak_bytes(subject, step) / model.weight.nbytes < 1.25


def test_it_shows_a_wrong_result_and_a_step_that_cannot_be_captured(monkeypatch):
    def function(x, w):
        return (x @ w.T).relu() * float(x[0, 0] > -100)

    def spoilt(plan, inputs, *rest, real=program.Plan.__call__, **named):
        return [each.mul_(1.25) for each in real(plan, inputs, *rest, **named)]

    monkeypatch.setattr(
        "cutlass_templates.tune.api.tuned", lambda template, *_: template.generate()
    )
    monkeypatch.setattr(program.Plan, "__call__", spoilt)
    _, x = mlp()
    result = ct.compare(function, x, w=x.clone())
    assert result.runs["max-autotune"].error < 0.01
    assert result.runs["cutlass"].error == pytest.approx(0.25, abs=0.01)
    assert "cannot be captured" in str(result)

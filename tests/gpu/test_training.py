import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.gpu.helpers import our_launches


class Gelu(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))


class Checkpointed(Gelu):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class SwiGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(256, 512, bias=False) for _ in range(2))
        self.down = nn.Linear(512, 256, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class StackedGeGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(256, 1024), nn.Linear(512, 256)

    def forward(self, x):
        up, gate = self.both(x).chunk(2, -1)
        return self.down(up * F.gelu(gate))


@pytest.mark.parametrize(
    ("build", "launches"), [(Gelu, 6), (Checkpointed, 7), (SwiGlu, 6), (StackedGeGlu, 6)]
)
def test_a_step_under_autocast_is_as_close_to_fp32_as_eager(build, launches, setting):
    setting("FORCE", 1)
    model = build().cuda()
    x = torch.randn(4, 96, 256, device="cuda", requires_grad=True)

    def step(run, enabled=True):
        with torch.autocast("cuda", torch.bfloat16, enabled):
            y = run(x)
        return y.float(), *torch.autograd.grad(y.float().square().sum(), (x, *model.parameters()))

    compiled = torch.compile(model, backend="cutlass")
    for ours, eager, true in zip(step(compiled), step(model), step(model, False), strict=True):
        assert (ours - true).norm() <= 1.5 * (eager - true).norm()
    assert our_launches(lambda: step(compiled)) == launches

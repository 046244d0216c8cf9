"""Layers to train, and the steps that train them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Encoder(nn.Module):
    """Two MLPs, each with a LayerNorm before it, and dropout inside and after it."""

    def __init__(self, width=64, rate=0.2):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                *(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(rate)),
                *(nn.Linear(2 * width, width), nn.Dropout(rate)),
            )
            for _ in range(2)
        )
        for layer in self.layers:
            for each in layer[0].parameters():
                nn.init.normal_(each)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return checkpoint(self.inner, *inputs, use_reentrant=False)


def first_dropout(x, weight, down):
    """Inductor draws the graph's seeds between the first GEMM and its dropout."""
    return F.linear(F.dropout(F.linear(x, weight), 0.5), down)


def accumulate(grad, dy, x):
    """As under autocast, where a weight's gradient has 16 bits until it is added."""
    grad += (dy.T @ x).float()


def results_of(run, leaves, *inputs, autocast=False):
    """The outputs and then the gradients, with the same draws and upstream gradients each time."""
    torch.manual_seed(1)
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        outputs = run(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(2)
    upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    gradients = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
    return [each.detach() for each in (*outputs, *gradients) if each is not None]


def step(model, *inputs, method="forward", compile=None, autocast=False):
    inputs = (inputs[0].detach().requires_grad_(), *inputs[1:])
    run = (compile or (lambda same: same))(getattr(model, method))
    return results_of(run, [inputs[0], *model.parameters()], *inputs, autocast=autocast)


def exact_step(model, *inputs, **options):
    return step(copy.deepcopy(model).double(), *(x.double() for x in inputs), **options)


def assert_as_close(found, exact, *others):
    """Each result may be 1.5 times as far from fp64 as the furthest of the others' is."""
    for i, (ours, true, *theirs) in enumerate(zip(found, exact, *others, strict=True)):
        own, *allowed = (float((x.double() - true).norm() / true.norm()) for x in (ours, *theirs))
        assert ours.dtype == theirs[0].dtype
        assert own <= 1.5 * max(allowed), f"result {i} is out by {own:.2g}, the others' {allowed}"


def accumulated(model, batches, compile=None, autocast=False):
    """The gradients of several batches. Compiled autograd adds to them inside its graph."""

    def train(x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            y = model(x)
        y.float().square().sum().backward()

    gradients = [torch.ones_like(each) for each in model.parameters()]
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    with torch._dynamo.config.patch(compiled_autograd=True):
        run = compile(train) if compile else train
        for x in batches:
            run(x)
    return gradients

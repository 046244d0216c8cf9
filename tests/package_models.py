"""Models to export, which between them have every kind of launch."""

import torch
import torch.nn.functional as F

import cutlass_templates as ct
from tests import block_models, cache_models, expert_models, quantized_models
from tests.quantized_models import whole

TOKENS = torch.export.Dim("tokens", min=1, max=2048)


class Forms(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"deep": (64, 8192), "odd": (40, 250), "stacked": (128, 256), "a": (16, 256)}
        shapes |= {"b": (128, 16), "table": (256, 72)}
        for name, shape in shapes.items():
            self.register_buffer(name, whole(-1, 1, *shape))
        self.register_buffer("codes", quantized_models.INT8)
        self.register_buffer("scales", quantized_models.scales(quantized_models.N))
        self.register_buffer("exact", whole(-1, 1, 256, 256, dtype=torch.float64))

    def forward(self, x):
        gate, up = F.linear(x, self.stacked).chunk(2, -1)
        y = x @ self.table
        return (
            F.linear(x.repeat(1, 32), self.deep),  # split-K
            F.linear(x[:, 1:251], self.odd).relu(),  # through copies
            torch.cat([gate.relu() * up, gate - up], -1),  # packed
            F.linear(-x, self.stacked) + F.linear(F.linear(x, self.a), self.b),  # a sum
            *(y.float().amax(0), y.float().square().sum(1)),  # reductions
            quantized_models.woq(x, self.codes, self.scales),
            (x.double().repeat(128, 1) @ self.exact).relu(),  # a shared library
            ct.gemm(x[None], self.table, "relu(acc) * alpha", alpha=0.5),
        )


class Experts(torch.nn.Module):
    def forward(self, x, logits, up, down):
        return expert_models.MODELS["stacked"][0](x, logits, up, down)


#: A model, its inputs for a number of tokens, which of their dimensions that is, and some numbers.
MODELS = {
    "forms": (Forms, lambda m: [whole(-1, 1, m, 256)], [0], (304, 1, 37, 2000)),
    "blocks": (
        lambda: block_models.Blocks(qk_norm=True).bfloat16(),
        lambda m: block_models.block_inputs(1, m),
        [1, 0, 0],
        (1024, 3, 130),
    ),
    "decode": (
        lambda: cache_models.model_and_inputs(cache_models.PUTS["counter"], 1, 1)[0],
        lambda m: block_models.block_inputs(1, m),
        [None] * 3,
        (1, 1, 1),
    ),
    "experts": (
        Experts,
        lambda m: expert_models.inputs_of("stacked", m),
        [None] * 4,
        (64,),
    ),
}


def built(name, device):
    """The model, and the inputs of some calls."""
    make, inputs_at, _, counts = MODELS[name]
    torch.manual_seed(0)
    model = make().to(device).requires_grad_(False)
    return model, [[each.to(device) for each in inputs_at(count)] for count in counts]


def exported(name, device="cpu"):
    model, calls = built(name, device)
    shapes = [None if dim is None else {dim: TOKENS} for dim in MODELS[name][2]]
    return torch.export.export(model, tuple(calls[0]), dynamic_shapes=shapes), calls

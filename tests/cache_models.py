"""Attention's inputs in a decode step, with each way in which models fill a static KV cache."""

import torch

from tests.block_models import Block, block_inputs

CAPACITY = 16


def _by_a_counter(model, cache, values):
    cache.index_copy_(2, torch.arange(values.shape[2], device=cache.device) + model.length, values)


def _by_positions(model, cache, values):
    cache[:, :, model.positions[: values.shape[2]]] = values


def _positions_first(model, cache, values):
    cache[:, model.positions[: values.shape[2]]] = values.transpose(1, 2)


def _doubled(model, cache, values):
    cache[:, :, model.positions[: values.shape[2]]] = 2 * values


def _added(model, cache, values):
    at = [None, None, model.positions[: values.shape[2]]]
    torch.ops.aten.index_put_(cache, at, values, True)


def _with_its_old_values(model, cache, values):
    model.seen.copy_(cache.sum())
    _by_positions(model, cache, values)


def _heads_for_tokens(model, cache, values):
    cache[:, :, model.positions[:2]] = values.transpose(1, 2)


def _at_a_place_from_q(model, cache, values):
    cache[:, :, model.positions[: values.shape[2]] + (model.q.sum() > 1e9)] = values


PUTS = {"counter": _by_a_counter, "positions": _by_positions, "positions first": _positions_first}
#: None of these only appends the launch's own results.
OTHER_PUTS = {
    "doubled": _doubled,
    "added": _added,
    "with its old values": _with_its_old_values,
    "heads for tokens": _heads_for_tokens,
    "at a place from q": _at_a_place_from_q,
}


class Cached(Block):
    def __init__(self, put, batch, **options):
        super().__init__(**options)
        self.put = put
        shape = (CAPACITY, 2) if put is _positions_first else (2, CAPACITY)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(batch, *shape, self.head))
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("length", torch.tensor(3))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("positions", torch.tensor([5, -2, 0, 7]))

    def forward(self, x, cos, sin):
        self.q, *pair = self.project(self.norm(x, self.gains[0]), cos, sin)
        for cache, values in zip((self.keys, self.values), pair, strict=True):
            self.put(self, cache, values)
        q, self.q = self.q, None
        for counter in (self.length, self.steps):
            counter.add_(x.shape[1])
        return q, self.keys * 2, self.values * 2


def model_and_inputs(put, batch, tokens, device="cpu", **sizes):
    model = Cached(put, batch, qk_norm=True, **sizes).to(device, torch.bfloat16)
    return model, [each.to(device) for each in block_inputs(batch, tokens, **sizes)]


def assert_steps_agree(model, compiled, twin, inputs, steps=2):
    """`compiled` runs `model`. A slot that eager's `twin` leaves alone must keep its bits."""
    with torch.no_grad():
        for _ in range(steps):
            inputs = [inputs[0].roll(1, -1), *inputs[1:]]
            before = [twin.keys.clone(), twin.values.clone()]
            found, expected = compiled(*inputs), twin(*inputs)
            for ours, theirs in zip(
                (*found, *model.buffers()), (*expected, *twin.buffers()), strict=True
            ):
                margin = 0.03 * theirs.abs().max().item() * theirs.is_floating_point()
                torch.testing.assert_close(ours, theirs, rtol=0, atol=margin)
            for ours, theirs, old in zip(model.buffers(), twin.buffers(), before, strict=False):
                is_kept = (theirs == old).all(-1)
                assert torch.equal(ours[is_kept], old[is_kept])
                ours.copy_(theirs)

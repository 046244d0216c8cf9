"""Calls on small tensors whose slowest dimension spans gigabytes, which 32 bits cannot address."""

import math

from tests.drawn.calls import Call

#: The arena is cut into rows of this pitch, and each tensor has its own columns of them.
ROWS = 320
PITCH_BYTES = 2**25
LARGEST = 1200


class FarCall(Call):
    def __init__(self, caller, seed, index, arena):
        self.arena, self.used_bytes = arena, 0
        super().__init__(caller, seed, index, arena.device, LARGEST)

    def _place(self, shape, dtype, order, fill):
        strides, _ = self._strides(shape, dtype.itemsize, order)
        axes = sorted((i for i, size in enumerate(shape) if size > 1), key=strides.__getitem__)
        span = 1 + sum((shape[i] - 1) * strides[i] for i in axes)
        if axes and shape[last := axes[-1]] <= ROWS and (strides[last] > 1 or order is None):
            span -= (shape[last] - 1) * strides[last]
            strides[last] = (ROWS - 1) // (shape[last] - 1) * len(self.arena) // ROWS
            strides[last] //= dtype.itemsize
        start = self.used_bytes
        self.used_bytes += math.ceil(span * dtype.itemsize / 256) * 256
        assert self.used_bytes <= len(self.arena) // ROWS
        unguarded = self.arena[:0]
        return unguarded, self.arena.view(dtype).as_strided(shape, strides, start // dtype.itemsize)

    def _launch(self, inputs, outs):
        """The tensors interleave, so the plan would otherwise copy the outputs."""
        self.caller.request._program.plan(inputs, outs)(inputs, outs, are_fresh=True)

"""Seeded calls of the kernel for quantised weights."""

import torch

from tests.drawn import decoding
from tests.drawn.calls import POISON, Call
from tests.drawn.far import FarCall

#: The greatest byte that is drawn, which keeps sums exact. A nibble may be any.
_MOST = 15


class QuantizedCall(Call):
    @property
    def _form(self):
        return self.problem._quantized

    def _sizes(self):
        sizes, is_tiled = super()._sizes(), "tiled" in self._form
        if self.is_first and (config := self.caller.config).sliced_k > 1:  # its rings are longer
            sizes["k"] += self.largest // 256 * config.tile_k * min(config.split_k, 2)
        least = 128 if is_tiled else 32 if self._form.split("-")[0] in decoding.NIBBLES else 16
        multiples = {"k": max(least, decoding.group_of(self._form) or 0), "n": 8 if is_tiled else 1}
        multiples["n"] = max(multiples["n"], self.problem.graph.head)
        whole = {x: max(1, -(-sizes[x] // each)) * each for x, each in multiples.items()}
        return sizes | whole | {"batch": None}

    def _shape(self, argument, sizes):
        if argument.name == "a" or argument.role not in ("operand", "scale"):
            return super()._shape(argument, sizes)
        depth, columns = argument.dims
        rows = [sizes["k"] // int(depth.partition("//")[2] or 1)] if depth else []
        return (*rows, sizes["n"] * (2 if columns == "2n" else 1))

    def _operand(self, shape, dtype):
        """A gated pair's products are multiplied, so there A has about four values in a row."""
        if len(self.problem.graph.products) == 1:
            return super()._operand(shape, dtype).clamp(-3, 3)
        is_kept = self._whole_numbers(shape, 0, shape[-1] // 4) == 0
        return self._whole_numbers(shape, -1, 1) * is_kept

    def _values(self, argument, shape):
        if argument.role == "operand":
            ends = {"int32": (-(2**31), 2**31 - 1), "uint8": (0, 255)}
            return self._whole_numbers(shape, *ends.get(argument.dtype.name, (-_MOST, _MOST)))
        exponents, zeros = self._whole_numbers(shape, 0, 1), self._whole_numbers(shape, 0, 8)
        if "tiled" in self._form:
            return torch.where(
                torch.arange(shape[-1], device=self.device) % 2 == 0, 2**exponents, zeros
            )
        if argument.name.endswith("zeros"):
            return zeros
        return exponents + 127 if "e8m0" in self._form else 2**exponents

    def _input(self, argument, sizes, earlier):
        if argument.name == "a" or argument.role not in ("operand", "scale"):
            return super()._input(argument, sizes, earlier)
        dtype, shape = getattr(torch, argument.dtype.torch_name), self._shape(argument, sizes)
        values, order = self._values(argument, shape), None
        if argument.dtype.name == "int32":  # tiles must be contiguous
            return values.to(dtype).T.contiguous().T
        if argument.role == "operand" or "tiled" in self._form:
            order = "c" if argument.role == "operand" else "r"
        buffer, tensor = self._place(shape, dtype, order, POISON)
        self.buffers.append((buffer, tensor.copy_(values), buffer.clone()))
        return tensor

    def _widened(self, inputs):
        return super()._widened(inputs | decoding.weights_of(self.problem, inputs))


class FarQuantizedCall(QuantizedCall, FarCall):
    pass

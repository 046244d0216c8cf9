"""Seeded calls of a kernel with free sizes: shapes, strides, offsets, aliases and values.

Two calls in a row differ only in their addresses and values, so the second meets the first's plan.
"""

import math
import random
import re

import torch

from cutlass_templates.runtime.sparse import SparseWeight
from cutlass_templates.spec.launch import APPEND
from tests.drawn import appends, fp64, kernels

#: A NaN in each float type, and no bool. It lies around the inputs, and in the outputs.
POISON = 0xFF
SENTINEL = 0x5A
#: The first calls are small and use their tensors in place, for the sanitizers.
SMALL_CALLS = 6
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(tensor):
    return tensor.view(_BITS[tensor.itemsize])


class Call:
    def __init__(self, caller, seed, index, device, largest=3000):
        self.caller, self.problem, self.device = caller, caller.request.problem, device
        self.siblings = caller.request._siblings
        self.largest = largest
        key = f"{self.problem} {caller.config} {seed}"
        self.shapes = random.Random(f"{key} shapes {index // 2}")
        self.values = random.Random(f"{key} values {index}")
        self.generator = torch.Generator(device).manual_seed(self.values.getrandbits(32))
        self.is_first, self.is_small = index < 2, index < SMALL_CALLS
        #: Whether the tensors are such that the kernel can use them with no copy.
        self.is_tidy = self.is_small or self.shapes.random() < 0.7
        self.may_start_late = not self.is_small and self.values.random() < 0.2
        #: Each allocation, and the bytes that it must hold afterwards, the outputs apart.
        self.buffers = []

        siblings, sizes = self.siblings, self._sizes()
        self.members = [self._member(sizes, {})]
        for _ in range(siblings.count - 1):
            first = self.members[0][0]
            shared = {x: first[x] for x in first if (x == "a") == (siblings.axis == "n")}
            own = self._sizes()[siblings.axis]
            if (sizes["batch"] or 1) > largest:  # or the reference would take tens of gigabytes
                own = min(
                    own, sizes["m"] if siblings.axis == "m" else self.problem.graph.head or 16
                )
            self.members.append(self._member(sizes | {siblings.axis: own}, shared))

    def _size(self, tile, most, multiple):
        rng = self.shapes
        near_an_edge = rng.randint(1, 3) * rng.choice([tile, 64]) + rng.choice([-8, -1, 0, 1, 8])
        size = rng.choice([rng.randint(1, 20), near_an_edge, rng.randint(1, most)])
        return math.ceil(max(1, min(size, most)) / multiple) * multiple

    def _sizes(self):
        rng, problem, config = self.shapes, self.problem, self.caller.config
        is_whole = self.is_tidy and (problem.aligned or rng.random() < 0.2)
        most = dict.fromkeys("mnk", self.largest // (8 if self.is_small else 4))
        for name in rng.sample("mnk", 0 if self.is_small else rng.choice([0, 0, 1, 2])):
            most[name] = self.largest
        whole_k = problem.sparse or (self.is_tidy and not hasattr(config, "swap_ab"))
        sizes = {
            "m": self._size(getattr(config, "tile_m", 1), most["m"], 1),
            "n": self._size(getattr(config, "tile_n", 8), most["n"], 16 if is_whole else 1),
            "k": self._size(128, most["k"] * (2 if self.is_small else 1), 16 if whole_k else 1),
            "batch": rng.choice([None, None, 1, 2, 3]),
        }
        if self.is_first:  # several tiles, and more than a lap of the ring of stages in each
            sizes |= {"batch": 3, "k": sizes["k"] + self.largest // 64 * 48}
        elif problem.grouped:
            sizes["batch"] = rng.choice(
                [1, 2, 3, 8, 40 if max(most.values()) < self.largest else 5]
            )
        if (
            not self.is_small
            and getattr(config, "split_k", 1) == 1
            and not problem.grouped
            and rng.random() < 0.03
        ):
            sizes = {name: min(size, 16) for name, size in sizes.items() if name != "batch"}
            sizes["batch"] = 22 * self.largest  # more than one side of a grid may be
        if problem.sparse:
            sizes["batch"] = None
        if not self.is_tidy and rng.random() < 0.15:
            sizes[rng.choice("m" if problem.sparse else "k" if self.siblings.sizes else "mnk")] = 0
        for axis in re.findall(r"amax\(.*?,([mn])\)", problem.epilogue or ""):
            sizes[axis] = sizes[axis] or 1
        if head := problem.graph.head:
            sizes["n"] += -sizes["n"] % head
            if (sizes["batch"] or 1) > self.largest:
                sizes["m"] = min(sizes["m"], 4)
        if problem.graph.norm:
            sizes["k"] = max(8, sizes["k"] // 8 * 8)
        if "gathered" in problem._grouping:
            sizes["tokens"] = rng.choice([0 if not self.is_tidy else 1, 5, 300, 300])
        for name in problem._added_sizes:
            is_empty = not self.is_tidy and rng.random() < 0.1
            sizes[name] = 0 if is_empty else self._size(64, self.largest // 8, 1)
        return sizes

    def _strides(self, shape, size_bytes, order):
        """`order` is how the kernel wants a matrix to lie, or None if any strides will do."""
        rng = self.shapes
        is_free = order is None or (not self.is_tidy and rng.random() < 0.4)
        axes = list(range(len(shape)))[::-1]  # from the fastest to the slowest
        if len(shape) > 1 and (rng.random() < 0.3 if is_free else order == "c"):
            axes[:2] = axes[1::-1]
        if len(shape) == 3 and rng.random() < 0.25:  # as the heads of attention lie
            axes[1:] = axes[:0:-1]
        unit = 1 if is_free else self._alignment_bytes // size_bytes or 1
        strides, reach = [0] * len(shape), rng.choice([1, 1, 1, 2]) if is_free else 1
        for axis in axes:
            strides[axis] = reach
            reach = (
                math.ceil(reach * max(1, shape[axis]) / unit) + rng.choice([0, 0, 1, 9])
            ) * unit
        return strides, is_free

    @property
    def _alignment_bytes(self):
        return getattr(self.caller.config, "alignment_bytes", 16)

    @property
    def _leaves_rows(self):
        return self.problem.format.has_row_groups and not self.problem.format.filled

    def _place(self, shape, dtype, order, fill):
        """A view of an allocation that is filled with one byte, and may end where the view does."""
        strides, is_free = self._strides(shape, dtype.itemsize, order)
        unit = 1 if is_free or self.may_start_late else self._alignment_bytes // dtype.itemsize or 1
        before, after = (self.values.choice([0, 0, 1, 3, 64]) * unit for _ in range(2))
        span = 1 + sum(max(0, n - 1) * step for n, step in zip(shape, strides, strict=True))
        count = (before + span + after) * dtype.itemsize
        is_copied = getattr(self.caller.config, "is_multistage", False)
        if order and fill == POISON and (is_copied or "gathered" in self.problem._grouping):
            count += -count % self._alignment_bytes  # it loads whole vectors: see docs/testing.md
        buffer = torch.full((count,), fill, dtype=torch.uint8, device=self.device)
        return buffer, buffer.view(dtype).as_strided(shape, strides, before)

    def _whole_numbers(self, shape, low, high):
        options = {"generator": self.generator, "device": self.device, "dtype": torch.float64}
        return torch.randint(low, high + 1, shape, **options)

    def _operand(self, shape, dtype):
        """Small enough that every sum is exact, and large enough that some outputs are rounded."""
        problem = self.problem
        most = self.values.choice([1, 3, 15])
        if len(problem.graph.products) > 1 or problem.dtype in kernels.FP8:
            most = 1
        elif dtype == torch.int8 and not problem.epilogue:
            most = 127
        values = self._whole_numbers(shape, -most, most)
        if dtype != torch.int8 and values.numel() and not problem.sparse:
            for _ in range(self.values.choice([0] * 9 + [2])):
                odd = [math.nan, *[math.inf, -math.inf] * (dtype.itemsize > 1)]
                values.view(-1)[self.values.randrange(values.numel())] = self.values.choice(odd)
        return values

    def _ends(self, sizes):
        m, rng = sizes["m" if self.problem.format.has_row_groups else "k"], self.values
        ends = [
            rng.choice([rng.randint(0, m)] * 4 + [0, m, m // 64 * 64])
            for _ in range(sizes["batch"])
        ]
        return sorted([*ends[:-1], m if rng.random() < 0.7 else ends[-1]])

    def _shape(self, argument, sizes):
        rng, batch = self.shapes, sizes["batch"]
        sizes = sizes | {f"{x}_blocks": math.ceil(sizes[x] / 128) for x in "nk"}
        if argument.run:
            sizes[argument.dims[0]] = math.ceil(sizes["m"] / argument.run)
        if argument.head:
            sizes[argument.dims[1]] = argument.head
        sizes["2n"] = 2 * sizes["n"]
        if argument.field == "a":
            sizes["m"] = sizes.get("tokens", sizes["m"])
        shape = tuple(sizes.get(dim, 1) for dim in argument.dims)
        if argument.role == "offsets":
            return (batch,)
        if argument.role == "indices":
            return (sizes["m"],)
        if self.problem.format.has_row_groups:
            has_batch = argument.dims[0] == "k" or (
                argument.dims == ("", "n") and rng.random() < 0.5
            )
        elif self.problem.grouped:
            has_batch = argument.role == "output" or (
                argument.role == "input" and rng.random() < 0.5
            )
        else:
            is_needed = argument.role == "output" or argument.field == sizes["batched"]
            has_batch = batch and (is_needed or rng.random() < 0.6)
        if argument.reduced_axis:
            return (batch,) * bool(has_batch) + (sizes["".join(argument.dims)],)
        if has_batch:
            return (batch, *shape)
        return shape if rng.random() < 0.5 else tuple(sizes[dim] for dim in argument.dims if dim)

    def _order(self, argument):
        if argument.role in ("operand", "addend"):
            return self.problem.layout[argument.dims[1].endswith("n")]
        is_matrix = argument.dims[0] == "m" and (argument.dims[1] == "n" or argument.head)
        if is_matrix and (self.problem.aligned or self.shapes.random() < 0.2):
            return "r"
        return None

    def _input(self, argument, sizes, earlier):
        if argument.dtype is None:
            return self.values.choice([0.5, 2, -1, 0.25, 3.0])
        if argument.name == "up" and "interleaved" in self.problem._grouping:
            return earlier["gate"]
        dtype, shape = getattr(torch, argument.dtype.torch_name), self._shape(argument, sizes)
        shape = earlier["gate"].shape if argument.name == "up" else shape
        if argument.role in ("operand", "addend"):
            values = self._operand(shape, dtype)
        elif argument.role == "scale":
            values = 2 ** self._whole_numbers(shape, -1, 1)
        elif argument.role == "offsets":
            values = torch.tensor(self._ends(sizes), device=self.device)
        elif argument.role == "indices":  # some count from the end, and some are out of range
            values = self._whole_numbers(shape, -sizes["tokens"] - 2, sizes["tokens"] + 1)
        else:
            values = self._whole_numbers(shape, -3 * dtype.is_signed, 3)
        if self.problem.sparse and argument.field == "b":
            ranks = self._whole_numbers((shape[0] // 4, 4, shape[1]), 0, 99).argsort(1)
            return (values * (ranks < 2).view(shape)).to(dtype)

        buffer, tensor = self._place(shape, dtype, self._order(argument), POISON)
        self.buffers.append((buffer, tensor.copy_(values), buffer.clone()))
        may_repeat = len(shape) == 3 or (shape and not self.is_tidy)
        if may_repeat and argument.role != "offsets" and self.shapes.random() < 0.15:
            axis = 0 if self.is_tidy else self.shapes.randrange(len(shape))
            return tensor.narrow(axis, 0, min(1, shape[axis])).expand(shape)
        return tensor

    def _output(self, argument, sizes, inputs):
        dtype, shape = getattr(torch, argument.dtype.torch_name), self._shape(argument, sizes)
        may_alias = not self.is_tidy and argument.field == "out0" and not self.siblings.sizes
        if may_alias and self.shapes.random() < 0.5:
            for each in inputs.values():  # it overwrites an input, if one fits
                is_whole = any(each is tensor for _, tensor, _ in self.buffers)
                if is_whole and (each.shape, each.dtype) == (shape, dtype):
                    return each
        buffer, out = self._place(shape, dtype, self._order(argument), SENTINEL)
        _bits(out).fill_(POISON if dtype.itemsize == 1 else -1)
        if self._leaves_rows:  # these rows must keep their values, and a copy may alter poison
            out[int(inputs["offsets"][-1]) :] = 1
        self.buffers.append((buffer, out, buffer.clone()))
        return out

    def _member(self, sizes, shared):
        """Its inputs by name, and its outputs. `shared` has the operands that it may not draw."""
        inputs = {}
        sizes = sizes | {"batched": self.shapes.choice(self.problem.inputs[:2]).field}
        if self.siblings.sizes:
            sizes["batched"] = "a"
        for each in self.problem.inputs:
            is_shared = each.role == "operand" and each.name in shared
            inputs[each.name] = shared[each.name] if is_shared else self._input(each, sizes, inputs)
        return inputs, [self._output(each, sizes, inputs) for each in self.problem.outputs]

    def _widened(self, inputs):
        values = {}
        for each in self.problem.inputs:
            value = torch.as_tensor(inputs[each.name], device=self.device).double().clone()
            values[each.name] = value[:, None] if each.dims[0] and value.dim() == 1 else value
            if each.head:
                weight = inputs[self.problem.inputs[1].name]
                values[each.name] = value.tile(weight.shape[-1] // each.head)
            if each.run:
                spread = values[each.name].repeat_interleave(each.run, -2)
                values[each.name] = spread[..., : inputs["a"].shape[-2], :]
        return values

    def _launch(self, inputs, outs):
        program = self.caller.request._program
        if self.values.random() < 0.5:
            program = program.loading_b_early
            torch.get_device_module(self.device).synchronize()  # B is written by then
        program(inputs, outs)

    def fault(self):
        """Makes the call, and says what is wrong with it, if anything."""
        expected, arguments, first_column = [], [], 0
        for inputs, outs in self.members:
            ends = inputs["offsets"].tolist() if self.problem.grouped else None
            results = fp64.results(self.problem, self._widened(inputs), ends, first_column)
            first_column += outs[0].shape[-1] * (self.siblings.axis == "n")
            for out, (result, slack) in zip(outs, results, strict=True):
                written = out[: ends[-1]] if self._leaves_rows else out
                expected.append((written, _bits(written).clone(), result, slack))
            packed = {"b": SparseWeight(inputs["b"])} if self.problem.sparse else {}
            arguments += (inputs | packed).values()

        self._launch(arguments, [x for _, outs in self.members for x in outs])

        for i, (out, before, result, slack) in enumerate(expected):
            if (wrong := fp64.wrong_values(out, result, slack)).any():
                where = tuple(wrong.nonzero()[0].tolist())
                return (
                    f"output {i} is wrong in {int(wrong.sum())} of {wrong.numel()} values: "
                    f"at {where} it is {out[where].item()}, not {result[where].item()}"
                )
            _bits(out).copy_(before)
        program = self.caller.request._program
        if APPEND in program.launch.args and (
            wrong := appends.fault(program, arguments, self.values)
        ):
            return wrong
        now, then = (torch.cat([each[i] for each in self.buffers]) for i in (0, 2))
        return None if torch.equal(now, then) else "bytes outside the outputs have changed"

    def __str__(self):
        def show(x):
            is_tensor = isinstance(x, torch.Tensor)
            return f"{tuple(x.shape)}:{x.stride()}+{x.storage_offset()}" if is_tensor else x

        return "\n".join(
            " ".join(f"{k}={show(x)}" for k, x in (*inputs.items(), *(("out", x) for x in outs)))
            for inputs, outs in self.members
        )


def check(callers, count, make_call):
    """Makes `count` calls, each from a caller and an index, and reports each that goes wrong."""
    faults = []
    for index in range(count):
        caller = callers[index // 2 % len(callers)]
        call = make_call(caller, index=index)
        try:
            fault = call.fault()
        except Exception as error:
            raise AssertionError(f"call {index}\n{kernels.describe(caller)}\n{call}") from error
        if fault:
            faults.append(f"call {index}: {fault}\n{kernels.describe(caller)}\n{call}")
    return faults

"""A problem written in plain torch: the baseline that a kernel is timed against."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from cutlass_templates.bench.evaluation import evaluate
from cutlass_templates.runtime.formats import operands_of
from cutlass_templates.runtime.formats.dense import Folded
from cutlass_templates.runtime.tensors import allows_tf32, torch_dtype
from cutlass_templates.spec.dtypes import DTYPES, FP8, stored_dtype, to_dtype
from cutlass_templates.spec.epilogue.ir import Epilogue, Node
from cutlass_templates.spec.epilogue.ops import SELECTIONS
from cutlass_templates.spec.problem import GemmProblem

#: An input that the baseline would hand to its GEMM: by operation, the dimensions that it may span.
_Step = tuple[str, tuple[tuple[str, str], ...]]
_BIAS: _Step = ("add", (("", "n"),))
_ADDEND: _Step = ("add", (("", "n"), ("m", ""), ("m", "n")))
_SCALES: tuple[_Step, ...] = (("mul", (("m", ""), ("", ""))), ("mul", (("", "n"), ("", ""))))


def _take(
    problem: GemmProblem, graph: Epilogue, product: str, step: _Step, dtypes: Sequence[str]
) -> tuple[Epilogue, str | None]:
    """Takes out that step if it is the only reader of the product, and names its input."""
    fitting = {
        x.name for x in problem.inputs if x.dims in step[1] and x.dtype and x.dtype.name in dtypes
    }
    leaf = Node("product", text=product)
    for index, node in enumerate(graph.nodes):
        if node.op == step[0] and graph.nodes[node.args[0]] == leaf:
            other = graph.nodes[node.args[1]]
            if graph.uses[node.args[0]] == 1 and other.op == "input" and other.text in fitting:
                nodes = (*graph.nodes[:index], leaf, *graph.nodes[index + 1 :])
                return replace(graph, nodes=nodes), other.text
    return graph, None


@contextlib.contextmanager
def precision_of(problem: GemmProblem) -> Iterator[None]:
    """Lets torch round to TF32 if the problem does, as it may not in a process that only warms."""
    if problem.dtype != "tf32" or allows_tf32():
        yield
        return
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


class LibraryCalls:
    """A function of the problem's inputs, in two stages: library calls, then pointwise work.

    A sparse B is given as cuSPARSELt's tensor. With `is_stacked`, the caller multiplies a pair in
    one GEMM, so their biases are left to the second stage.
    """

    def __init__(self, problem: GemmProblem, *, is_stacked: bool = False) -> None:
        self._is_stacked = is_stacked
        self._problem, self._graph = problem, problem.graph
        self._operands = operands_of(problem)
        self._count = len(self._graph.products)
        self._names = [each.name for each in problem.inputs[1 + self._count :]]
        self._dtypes = [torch_dtype(each.dtype) for each in problem.outputs if each.dtype]
        #: For each product, the names of its two scales and of its bias.
        self._taken = [self._take_from(product) for product in self._graph.products]
        is_product = [self._graph.nodes[index].op for index in self._graph.outputs] == ["product"]
        self._product_dtype = self._dtype_of_products(is_product)
        #: Whether the first stage gives the result.
        self.is_one_call = is_product and self._dtypes[0] == self._product_dtype

    def _dtype_of_products(self, is_result: bool) -> torch.dtype:
        problem, (*scales, bias) = self._problem, self._taken[0]
        if problem.dtype not in FP8:
            return torch.int32 if problem.dtype == "int8" else torch_dtype(DTYPES[problem.dtype])
        named = {each.name: each for each in problem.inputs}
        if bias:
            return torch_dtype(named[bias].dtype or DTYPES["bf16"])
        is_by_tensor = not any(any(named[name].dims) for name in scales if name)
        allowed = (torch.float16, *[torch.float32] * is_by_tensor)
        return self._dtypes[0] if is_result and self._dtypes[0] in allowed else torch.bfloat16

    def _take_from(self, product: str) -> list[str | None]:
        problem, folds = self._problem, self._operands.baseline_folds
        scales = ["fp32"] * (problem.dtype in FP8 and folds)
        biases = ["bf16", "fp16"] if problem.dtype in FP8 else [stored_dtype(problem.dtype).name]
        takes_bias = folds and problem.batch == 1 and problem.dtype != "int8"
        takes_bias = takes_bias and not self._is_stacked
        bias = _ADDEND if problem.is_plain_product else _BIAS
        names = []
        for step, dtypes in (*((each, scales) for each in _SCALES), (bias, biases * takes_bias)):
            self._graph, name = _take(problem, self._graph, product, step, dtypes)
            names.append(name)
        return names

    @property
    def loses_no_bits(self) -> bool:
        """Whether the epilogue itself rounds each product as the first stage does in storing it."""
        graph, name = self._graph, to_dtype(self._product_dtype).name
        unrounded = set[int]()
        for index, node in enumerate(graph.nodes):
            if node.op == "product" or (node.op != name and unrounded.intersection(node.args)):
                if node.args and node.op not in SELECTIONS:
                    return self._product_dtype.itemsize > 2
                unrounded.add(index)
        return True

    def multiply(self, a: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
        named = dict(zip(self._names, rest[self._count :], strict=True))
        extras = [named[each.name] for each in self._problem.extras]
        products = []
        for index, (b, taken) in enumerate(zip(rest, self._taken, strict=False)):
            a_scale, b_scale, bias = (named[name] if name else None for name in taken)
            folded = Folded(a_scale, b_scale, bias, self._product_dtype)
            own = self._operands.extras_of(index, extras)
            products.append(self._operands.baseline(a, b, own, folded))
        return products

    def finish(
        self, products: Sequence[torch.Tensor], inputs: Sequence[Any], first_column: int = 0
    ) -> list[torch.Tensor]:
        if self.is_one_call:
            return list(products)
        extras = inputs[len(inputs) - len(self._problem.extras) :]
        inputs = [self._operands.epilogue_input(x, products[0].shape[-2], extras) for x in inputs]
        leaves = dict(zip((*self._graph.products, *self._names), (*products, *inputs), strict=True))
        dtype = torch.float64 if self._graph.is_wide else torch.float32
        results = evaluate(self._graph, leaves, dtype, first_column)
        outputs = self._graph.outputs  # equal ones must not share memory
        return [
            result.to(dtype, copy=outputs[i] in outputs[:i])
            for i, (result, dtype) in enumerate(zip(results, self._dtypes, strict=True))
        ]

    def __call__(self, *inputs: Any, first_column: int = 0) -> list[torch.Tensor]:
        """`first_column` is that of a sibling, among the whole problem's."""
        return self.finish(self.multiply(*inputs), inputs[1 + self._count :], first_column)

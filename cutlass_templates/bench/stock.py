"""A problem written in plain torch: the rival in a race."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from cutlass_templates.bench.reference import evaluate
from cutlass_templates.runtime.tensors import torch_dtype
from cutlass_templates.spec.epilogue import Epilogue, Node
from cutlass_templates.spec.problem import GemmProblem


def _without_bias(problem: GemmProblem) -> tuple[Epilogue, str | None]:
    """Takes out the `acc + bias[n]` that torch would leave to addmm, and names that bias."""
    graph = problem.graph
    biases = {
        x.name for x in problem.inputs if x.dims == ("", "n") and x.dtype == problem.inputs[0].dtype
    }
    for index, node in enumerate(graph.nodes):
        if node.op == "add" and problem.batch == 1:
            product, bias = (graph.nodes[arg] for arg in node.args)
            is_only_use = product == Node("product", text="acc") and graph.uses[node.args[0]] == 1
            if is_only_use and bias.op == "input" and bias.text in biases:
                nodes = (*graph.nodes[:index], product, *graph.nodes[index + 1 :])
                return replace(graph, nodes=nodes), bias.text
    return graph, None


class Stages:
    """A function of the problem's inputs, in two stages: cuBLAS calls, then pointwise work."""

    def __init__(self, problem: GemmProblem) -> None:
        self._graph, self._bias = _without_bias(problem)
        self._count = len(self._graph.products)
        self._names = [each.name for each in problem.inputs if each.role == "input"]
        self._dtypes = [torch_dtype(each.dtype) for each in problem.outputs if each.dtype]
        is_product = [self._graph.nodes[index].op for index in self._graph.outputs] == ["product"]
        #: Whether the first stage gives the result.
        self.is_one_call = is_product and problem.outputs[0].dtype == problem.inputs[0].dtype

    def multiply(self, a: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
        if self._bias:
            return [torch.addmm(rest[self._count + self._names.index(self._bias)], a, rest[0])]
        return [a @ weight for weight in rest[: self._count]]

    def finish(self, products: Sequence[torch.Tensor], inputs: Sequence[Any]) -> list[torch.Tensor]:
        if self.is_one_call:
            return list(products)
        leaves = dict(zip((*self._graph.products, *self._names), (*products, *inputs), strict=True))
        results = evaluate(self._graph, leaves, torch.float64 if self._graph.is_wide else torch.float32)
        return [result.to(dtype) for result, dtype in zip(results, self._dtypes, strict=True)]

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        return self.finish(self.multiply(*inputs), inputs[1 + self._count :])

"""A problem written in plain torch: the rival in a race."""

from collections.abc import Callable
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


def torch_function(problem: GemmProblem) -> Callable[..., list[torch.Tensor]]:
    """A function of the problem's inputs. With no epilogue but a bias, it is one cuBLAS call."""
    graph, bias = _without_bias(problem)
    names = [each.name for each in problem.inputs]
    dtypes = [torch_dtype(each.dtype) for each in problem.outputs if each.dtype]
    is_plain = [graph.nodes[index].op for index in graph.outputs] == ["product"]

    def run(*inputs: Any) -> list[torch.Tensor]:
        leaves = dict(zip(names, inputs, strict=True))
        for product, weight in zip(graph.products, inputs[1:], strict=False):
            a = inputs[0]
            leaves[product] = torch.addmm(leaves[bias], a, weight) if bias else a @ weight
        results = [leaves["acc"]] if is_plain else evaluate(graph, leaves, torch.float32)
        return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]

    return run

"""Replaces each head and its loss in Dynamo's graph with our operator, where that pays."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from cutlass_templates import log, settings
from cutlass_templates.compat import config
from cutlass_templates.errors import require
from cutlass_templates.inductor import cache_artifacts, report
from cutlass_templates.inductor.fallback import falling_back
from cutlass_templates.inductor.loss import matcher, ops, returned_logits, selection
from cutlass_templates.inductor.loss.matcher import Match, name_of, value
from cutlass_templates.inductor.loss.returned_logits import Returned
from cutlass_templates.inductor.report import Decision
from cutlass_templates.inductor.task import sum_order_for
from cutlass_templates.tune import winners
from cutlass_templates.workload import recorder

#: With fewer, the passes that are saved take less time than the operator's small kernels.
MIN_LOGITS = 2**25


def _require_wanted(found: Match) -> None:
    require(not config.emulate_precision_casts, "eager's roundings are emulated")
    require(not config.cpp_wrapper, "its loop over the chunks runs in Python")
    require(sum_order_for(torch.bfloat16) == "any", "the order of sums is fixed")
    require(found.tokens * found.head.vocabulary >= MIN_LOGITS, "it has too few logits to gain")


def _memory_note(found: Match) -> str:
    head = found.head
    if found.readers:
        is_returned = found.readers[0].op == "output"
        holder = "the model returns them" if is_returned else f"{found.readers[0].name} reads them"
        return f"all the logits are in memory, since {holder}"
    if head.method == "kept":
        return "every token's exponentials are kept, since each loss has a gradient of its own"
    return f"the logits are never stored, and a chunk has up to {head.chunk_tokens} tokens"


def _saves_memory(found: Match) -> bool:
    """Its fp32 gradient lies beside a chunk and beside its own cast: both at once if it defers."""
    head = found.head
    beside = (head.chunk_tokens, head.trained_columns)
    needed_rows = head.trained_columns + (sum(beside) if head.defers else max(beside))
    return found.tokens > needed_rows and not found.readers and head.method != "kept"


def _select(found: Match, title: str) -> tuple[Decision, str | None]:
    """Also gives the kernels' specs, if the rewrite is taken."""
    head, device = found.head, value(found.x).device
    kernels, notes = selection.tuned(head, device), [_memory_note(found)]
    # More tokens only add to the gain, and the baseline may not fit in memory.
    tokens = min(found.tokens, head.chunk_tokens)
    outcome = None if settings.force() else selection.compare(head, kernels, tokens, device)
    for task, kernel in zip(head.tasks, kernels, strict=True):
        cache_artifacts.record(kernel, winners.folder(task.template(device)))
    if outcome and not outcome.is_won and not _saves_memory(found):
        return Decision(gemm=title, notes=(f"it is no faster as one operator: {outcome}",)), None
    notes += ["the GEMM for its input's gradient is cuBLAS's"] * head.trains[0]
    decision = Decision(
        gemm=title, fused=head.epilogue, kernel=kernels[0].name, config=str(kernels[0].config)
    )
    if outcome:
        times = (each * found.tokens / tokens for each in (outcome.ours_us, outcome.stock_us))
        decision = replace(decision, ours_us=next(times), stock_us=next(times))
        notes += [f"its times are scaled from those at {tokens} tokens"] * (tokens != found.tokens)
    return replace(decision, notes=tuple(notes)), selection.spec_of(head, kernels)


def _read_tokens(found: Match, tokens: Any) -> Any:
    """Takes the tokens' numbers through the logits' views, as if each were a row of one logit."""

    def proxy(node: Node) -> Any:
        return Proxy(node, tokens.tracer)

    for step, axis in found.chain.items():
        if name_of(step) in matcher.VIEWS:
            (copy := step.graph.node_copy(step)).replace_input_with(
                step.all_input_nodes[0], tokens.node
            )
            tokens = proxy(copy)
        elif step is found.product or name_of(step) in matcher.RESHAPES:
            tokens = tokens.reshape_as(proxy(step).narrow(axis, 0, 1))
    return tokens.flatten()


def _replace_loss(found: Match, spec: str) -> Any:
    """Gives the operator's results. The old nodes stay for their sizes, and are never computed."""
    head, loss, tracer = found.head, found.loss, GraphAppendingTracer(found.x.graph)

    def proxy(node: Node | None, has_gradient: bool = True) -> Any:
        return node and (Proxy(node, tracer) if has_gradient else Proxy(node, tracer).detach())

    x, weight, bias = map(proxy, (found.x, found.weight, found.bias), head.trains)
    x, weight = x.flatten(0, -2), weight.t() if found.is_transposed else weight
    labels = own_labels = proxy(loss.labels).flatten()
    # A gather may read fewer tokens than there are. These views guard that it does not.
    if picks := any(name_of(step) in matcher.VIEWS for step in found.chain):
        ignored = labels.new_full((x.size(0),), head.ignore_index)
        read = _read_tokens(found, torch.ones_like(ignored).cumsum(0) - 1)
        labels = ignored.scatter(0, read, labels.view_as(read))
    else:
        labels = labels.view(x.size(0))

    results = ops.run(x, weight, bias, labels, head.text, spec)
    result = results[0]
    if loss.reduction == "mean":
        result = result / (own_labels != head.ignore_index).sum()
    elif not head.is_summed:
        result = (result.gather(0, read) if picks else result).reshape_as(proxy(loss.labels))
    result = (-result if loss.reduction == "gather" else result).to(value(loss.node).dtype)
    loss.node.replace_all_uses_with(result.node)
    return results


def _apply(found: Match, spec: str) -> Returned | None:
    graph, loss = found.x.graph, found.loss.node
    for size in value(found.weight).shape:
        int(size)  # guards a symbolic size, since the operator's are constants
    last, output, returned = loss.prev, graph.output_node(), None
    if found.stored and output in found.readers and value(found.stored).requires_grad:
        attach = partial(returned_logits.FusedLogits.apply, (found.head, found.is_transposed))
        operands = [x for x in (found.x, found.weight, found.bias) if x]
        returned = returned_logits.beside_operands(output, found.stored, operands, attach)
    with graph.inserting_before(loss):
        results = _replace_loss(found, spec)
        if found.stored:
            logits = results[1].reshape_as(Proxy(found.stored, results.tracer)).node
            for reader in found.readers:
                reader.replace_input_with(found.stored, logits)
    while (last := last.next) is not loss:
        last.meta = {name: each for name, each in loss.meta.items() if name != "example_value"}
    return returned


def _title(loss: Node, found: Match | None) -> str:
    if not found:
        return name_of(loss)
    return f"{found.tokens}x{found.head.vocabulary}x{found.head.width} bf16 with its loss"


def fuse_losses(module: GraphModule) -> list[Returned]:
    """Gives the logits that the graph now returns without their gradient."""
    chosen: list[tuple[Match, str]] = []
    for loss in matcher.losses_in(module.graph):
        found, decision, spec, notes = None, None, None, list[str]()
        with falling_back(loss.name, notes):
            found = matcher.match(loss)
            _require_wanted(found)
            selection.note(found.head)
            require(not recorder.targets(), "it is being recorded")
            decision, spec = _select(found, _title(loss, found))
        decision = decision or Decision(gemm=_title(loss, found), notes=tuple(notes))
        decision = report.revise(None, [found.product if found else loss], decision)
        log.logger().info("%s: %s", decision.gemm, decision.summary)
        chosen += [(found, spec)] if found and spec else []
    returned = [_apply(*each) for each in chosen]
    if chosen:
        module.recompile()
    return [each for each in returned if each]

"""What became of each GEMM, for the log and for `ct.report()`.

Decisions are kept among Inductor's counters. Inductor stores those with a compiled graph and adds
them again on a cache hit, so a process that compiled nothing can still give a report. They
need no format version, since a graph's key covers our sources, and no other release finds it.
"""

import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace

from torch.fx import Node

from cutlass_templates.compat import counters

_PREFIX = "cutlass_templates:"
_META = "cutlass_templates_decision"
_STACKS = ("nn_module_stack", "fwd_nn_module_stack")
_WIDTH = 100
LEFT = "left to the baseline"


@dataclass(frozen=True, kw_only=True)
class Decision:
    #: The modules that it comes from, with `*` for the number of a layer.
    module: str = ""
    #: Sizes, type and layout.
    gemm: str
    #: The epilogue that our kernel computes, if it has one.
    fused: str | None = None
    #: None when the baseline runs.
    kernel: str | None = None
    config: str | None = None
    #: None when nothing was timed. Both include the neighbouring kernels that differ.
    ours_us: float | None = None
    stock_us: float | None = None
    #: Why it was left alone or not fused, and who runs each range of a symbolic M.
    notes: tuple[str, ...] = ()
    #: How many calls in the compiled graphs are like this one.
    count: int = 1
    #: Work of the baseline's that is left out, where the kernel stays the baseline's.
    dropped: str | None = None

    @property
    def summary(self) -> str:
        winner = f"{self.kernel} ({self.config})" if self.kernel else "baseline"
        winner += f", without {self.dropped}" if self.dropped else ""
        if self.ours_us is None or self.stock_us is None:
            return winner
        ratio = self.stock_us / self.ours_us
        return (
            f"{winner}; ours {self.ours_us:.1f} us, baseline {self.stock_us:.1f} us, {ratio:.2f}x"
        )

    def __str__(self) -> str:
        fused = [f"fused: {self.fused}"] if self.fused else []
        title = f"{self.count} x {self.gemm}" + (f" in {self.module}" if self.module else "")
        lines = (
            textwrap.fill(line, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for line in (self.summary, *fused, *self.notes)
        )
        return "\n".join([title, *lines])


def saved_us(entries: Iterable[Decision]) -> float:
    """What one run of each compiled graph should gain, by these entries' own timings."""
    timed = ((x.count, x.stock_us, x.ours_us) for x in entries if x.kernel or x.dropped)
    return sum(count * (theirs - ours) for count, theirs, ours in timed if theirs and ours)


class Report(tuple[Decision, ...]):
    def __repr__(self) -> str:
        if not self:
            return "No GEMM has been compiled with the cutlass backend."
        ours = sum(each.count for each in self if each.kernel)
        total = sum(each.count for each in self if not each.dropped)
        return "\n".join([*map(str, self), f"{ours} of {total} calls run on our kernels."])


def _module(node: Node) -> str:
    """A node that one of Inductor's patterns made may have no stack, but its operands' views do."""
    views = (x for x in reversed(node.all_input_nodes) if getattr(x.target, "is_view", False))
    node = next((x for x in (node, *views) if any(map(x.meta.get, _STACKS))), node)
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((str(entry[0]) for entry in reversed(stack.values())), "")
    words = [word for word in re.findall(r"\w+", path) if word not in ("L", "self", "_modules")]
    name = ".".join("*" if word.isdecimal() else word for word in words)
    return f"{name} (backward)" if name and "nn_module_stack" not in node.meta else name


def _key(decision: Decision) -> str:
    return _PREFIX + json.dumps(asdict(decision))


def revise(previous: Decision | None, gemms: Iterable[Node], decision: Decision) -> Decision:
    """Notes one call that stands for these nodes, in place of an earlier word on it."""
    tally = counters["inductor"]
    if previous:
        tally[_key(previous)] -= 1
    decision = replace(decision, module=", ".join(dict.fromkeys(filter(None, map(_module, gemms)))))
    tally[_key(decision)] += 1
    return decision


def take(node: Node) -> Decision | None:
    """The pass's word on the node, for the first of the GEMMs that Inductor lowers it to."""
    found: Decision | None = node.meta.pop(_META, None)
    return found


def record(gemms: Sequence[Node], decision: Decision) -> Decision:
    """As `revise`, in place of any earlier word on any of these nodes."""
    for previous in filter(None, map(take, gemms)):
        counters["inductor"][_key(previous)] -= 1
    gemms[0].meta[_META] = decision = revise(None, gemms, decision)
    return decision


def hand_over(old: Node, new: Node) -> None:
    """For a node that takes another's place."""
    if found := take(old):
        new.meta[_META] = found


def as_passed_over(note: str) -> str:
    """The note of an attempt that failed, for a GEMM that runs on our kernel all the same."""
    return note.replace(LEFT, "a wider fusion was passed over", 1)


def tally() -> dict[str, int]:
    return {key: count for key, count in counters["inductor"].items() if key.startswith(_PREFIX)}


def reset_to(earlier_tally: dict[str, int]) -> None:
    for key in tally():
        counters["inductor"][key] = earlier_tally.get(key, 0)


def report(*, clear: bool = False) -> Report:
    """Each matrix product that this process has compiled with us, or loaded from Inductor's cache.

    Print it, or read its entries. A backward graph is there once it has run.

    Args:
        clear: Forget these entries, so that the next report holds only later ones.
    """
    found = report_since({})
    for key in tally() if clear else ():
        del counters["inductor"][key]
    return found


def report_since(earlier_tally: dict[str, int]) -> Report:
    entries = []
    for key, total in tally().items():
        if (count := total - earlier_tally.get(key, 0)) > 0:
            fields = json.loads(key.removeprefix(_PREFIX))
            entries.append(Decision(**fields | {"notes": tuple(fields["notes"]), "count": count}))
    return Report(entries)

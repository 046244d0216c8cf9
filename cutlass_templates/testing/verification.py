"""Keeps a call's tensors as they were, and holds each config to a reference."""

from collections.abc import Callable
from typing import Any

import torch

from cutlass_templates.compat import pytree
from cutlass_templates.errors import DeviceError
from cutlass_templates.interop.conversion import values_of
from cutlass_templates.interop.memory import raw_bytes, torch_view
from cutlass_templates.testing.arguments import JitArguments, is_tensor, tensors_in, with_tensors


class Snapshot:
    """The bytes of every tensor among the arguments, which it puts back on exit."""

    def __init__(self, arguments: JitArguments) -> None:
        self._saved = [(x, x.clone()) for x in map(raw_bytes, tensors_in(arguments))]

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        if not isinstance(error, DeviceError):
            self.restore()

    def restore(self) -> None:
        for memory, saved in self._saved:
            if not torch.equal(memory, saved):  # what was only read may be read-only
                memory.copy_(saved)


def _comparable(value: Any) -> Any:
    if not is_tensor(value):
        return value
    values = values_of(value).detach()
    is_fp8 = values.is_floating_point() and values.element_size() == 1
    return values.float() if is_fp8 else values.clone()


class Expectation:
    """What the reference leaves in the arguments, and what it returns."""

    def __init__(
        self,
        reference: Callable[..., Any],
        arguments: JitArguments,
        snapshot: Snapshot,
        tolerances: dict[str, Any],
    ) -> None:
        self._tensors = tensors_in(arguments)
        self._tolerances = tolerances
        views = with_tensors(arguments, lambda each: torch_view(each)[0])

        def outcome() -> tuple[list[Any], list[Any]]:
            with torch.no_grad():
                found = self._outcome(reference(*views.args, **views.kwargs))
            snapshot.restore()
            return found

        self._arguments, self._results = outcome()
        #: The tensors that the reference overwrites whole, and never reads.
        self._outputs = []
        for view in filter(torch.is_floating_point, tensors_in(views)):
            if not any(
                n > 1 and not step for n, step in zip(view.shape, view.stride(), strict=True)
            ):
                view.data.fill_(torch.nan)
                if self._difference(*outcome()) is None:
                    self._outputs.append(view)

    def poison(self) -> None:
        """So that a config that writes nothing fails, even if the outputs were right before."""
        for view in self._outputs:
            view.data.fill_(torch.nan)

    def mismatch(self, result: Any) -> str | None:
        """What is wrong with a config that has just run and returned this, if anything."""
        return self._difference(*self._outcome(result))

    def _outcome(self, result: Any) -> tuple[list[Any], list[Any]]:
        """An argument that is returned too, as by `out=`, counts as an argument alone."""
        own = {raw_bytes(each).data_ptr() for each in self._tensors}
        tensors = filter(is_tensor, pytree.tree_leaves(result))
        returned = [each for each in tensors if raw_bytes(each).data_ptr() not in own]
        return list(map(_comparable, self._tensors)), list(map(_comparable, returned))

    def _difference(self, arguments: list[Any], results: list[Any]) -> str | None:
        pairs = {
            "tensor argument": (arguments, self._arguments),
            "returned tensor": (results, self._results),
        }
        for role, (found, expected) in pairs.items():
            if len(found) != len(expected):
                return f"it returns {len(found)} new tensor(s), and the reference {len(expected)}"
            for place, pair in enumerate(zip(found, expected, strict=True)):
                try:
                    torch.testing.assert_close(*pair, equal_nan=True, **self._tolerances)
                except AssertionError as error:
                    return f"wrong result in {role} {place}: {' '.join(str(error).split())}"
        return None

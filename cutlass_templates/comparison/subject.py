"""One step of the user's model, as each contender runs it, and the state that the step changes."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from cutlass_templates.comparison.replica import modules_of, replicate
from cutlass_templates.comparison.twins import Twins, is_plain
from cutlass_templates.compat import pytree
from cutlass_templates.errors import InvalidInputError

_serial = itertools.count()


class Results(NamedTuple):
    outputs: list[torch.Tensor]
    #: One for each of the subject's `leaves`, or None where the step does not reach it.
    gradients: list[torch.Tensor | None]


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_() if tensor.grad_fn else tensor


def _roots(result: Any) -> list[torch.Tensor]:
    """Where backward starts: at the loss, if there is one, or else at every output."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    roots = [each for each in _tensors_in(result if loss is None else loss) if each.requires_grad]
    return roots[:1] if roots and roots[0].dim() == 0 else roots


def _own_frame(model: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its graphs, and the sizes that it has seen, by a function's code and name."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    code = call.__code__.replace(co_name=f"compared_{next(_serial)}")
    return types.FunctionType(code, call.__globals__, closure=call.__closure__)


class Subject:
    """Making one runs the model once, on copies, to learn what it reads and writes."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._model = getattr(model, "_orig_mod", model)
        self._arguments = (args, kwargs)
        if any(each.grad_fn for each in _tensors_in(self._arguments)):  # backward must stop there
            self._arguments = pytree.tree_map_only(torch.Tensor, _as_leaf, self._arguments)
        modules = modules_of(self._model)
        may_train = torch.is_grad_enabled() and (not modules or any(x.training for x in modules))
        self._random_state = _random_state()
        own, (args, kwargs) = replicate(self._model, self._arguments)
        try:
            with torch.set_grad_enabled(may_train), Twins() as twins:
                result = own(*args, **kwargs)
            self.is_random = not all(map(torch.equal, self._random_state, _random_state()))
        finally:
            _set_random_state(self._random_state)
            torch.clear_autocast_cache()
        if not (outputs := _tensors_in(result)):
            raise InvalidInputError("the model returns no tensor, so there is nothing to compare")
        self.device = next((x.device for x in outputs if x.is_cuda), outputs[0].device)
        self.is_training = bool(_roots(result))
        self.wide = torch.float32 if twins.is_narrow else torch.float64
        touched = (original for original, _ in twins.pairs.values())
        self.leaves = [x for x in touched if self.is_training and x.requires_grad and is_plain(x)]
        self._saved = [(each, each.detach().clone()) for each in twins.written()]
        self._seeds = [_seed_gradient(root, i) for i, root in enumerate(_roots(result))]

    def restore_tensors(self) -> None:
        for tensor, saved in self._saved:
            tensor.data.copy_(saved)

    @contextlib.contextmanager
    def from_the_start(self) -> Iterator[None]:
        """The tensors and the random state are as the user left them, before and after."""
        try:
            yield
        finally:
            self.restore_tensors()
            _set_random_state(self._random_state)

    def step(self, **compile_options: Any) -> Callable[[], Results]:
        """On a replica of its own, and compiled if there are options."""
        model, arguments = replicate(self._model, self._arguments)
        model = torch.compile(_own_frame(model), **compile_options) if compile_options else model

        def run() -> Results:
            result = self._forward(model, arguments)
            outputs = [each.detach() for each in _tensors_in(result)]
            return Results(outputs, self._backward(_roots(result), self.leaves))

        return run

    def precise(self) -> Results:
        """The step in the wider type."""
        model, arguments = replicate(self._model, self._arguments)
        matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
        before = matmul.fp32_precision, convolution.fp32_precision
        try:
            matmul.fp32_precision = convolution.fp32_precision = "ieee"
            with Twins(self.wide) as twins:
                result = self._forward(model, arguments)
            # An autograd.Function that is handed a parameter gives the original its gradient.
            own = [twins.pairs.get(id(x), (x, x))[1] for x in self.leaves]
            found = self._backward(_roots(result), [*own, *self.leaves], twins)
        finally:
            matmul.fp32_precision, convolution.fp32_precision = before
        gradients = [
            y if x is None else x if y is None or twin is leaf else x + y
            for x, y, twin, leaf in zip(found, found[len(own) :], own, self.leaves, strict=False)
        ]
        return Results([each.detach() for each in _tensors_in(result)], gradients)

    def _forward(self, model: Callable[..., Any], arguments: Any) -> Any:
        with torch.set_grad_enabled(self.is_training):
            result = model(*arguments[0], **arguments[1])
        torch.clear_autocast_cache()  # as leaving the user's autocast does after each step
        return result

    def _backward(
        self, roots: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor], mode: Any = None
    ) -> list[torch.Tensor | None]:
        """Given edges in place of tensors, torch keeps the mode on for what is recomputed."""
        if not leaves:
            return []
        seeds = [seed.to(root.dtype) for seed, root in zip(self._seeds, roots, strict=True)]
        with torch.enable_grad():
            starts, ends = ([*map(get_gradient_edge, each)] for each in (roots, leaves))
        with torch.autocast(self.device.type, enabled=False), mode or contextlib.nullcontext():
            return list(torch.autograd.grad(starts, ends, seeds, allow_unused=True))


def _seed_gradient(root: torch.Tensor, seed: int) -> torch.Tensor:
    if root.dim() == 0:
        return torch.ones_like(root)
    generator = torch.Generator(root.device).manual_seed(seed)
    return torch.empty_like(root).normal_(generator=generator)


def _random_state() -> list[torch.Tensor]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpus]


def _set_random_state(state: Sequence[torch.Tensor]) -> None:
    torch.set_rng_state(state[0])
    torch.cuda.set_rng_state_all(state[1:])

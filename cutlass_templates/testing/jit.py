"""`autotune_jit`: a function that tunes itself when it is called."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import driver
from cutlass_templates.testing.arguments import JitArguments, streams_in
from cutlass_templates.testing.compiled import is_jit
from cutlass_templates.testing.identity import describe
from cutlass_templates.testing.stored import Params
from cutlass_templates.testing.tuning import Tuner

_Function = Callable[..., Any]


def autotune_jit(
    params_dict: Mapping[str, Iterable[Any]],
    update_on_change: Sequence[str] | None = None,
    warmup_iterations: int = 10,
    iterations: int = 100,
    *,
    reference: _Function | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    cache: bool = True,
) -> Callable[[_Function], _Function]:
    """Decorates a `@cute.jit` function, or any other, which is then called without those params.

    It is tuned at its first call, and again for each new value of the arguments named in
    `update_on_change`. A tensor's value is its type, shape and strides. The rest is as in `tune`.
    """
    names = [update_on_change] if isinstance(update_on_change, str) else [*(update_on_change or ())]

    def decorate(func: _Function) -> _Function:
        counts = (warmup_iterations, iterations)
        tuner = Tuner(func, params_dict, counts, reference, (rtol, atol), cache)
        signature = inspect.signature(func)
        parameters = signature.parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        for name in (*names, *(() if takes_any else params_dict)):
            if name not in parameters:
                raise InvalidInputError(f"{func.__name__} has no parameter `{name}`")
        watched = [*names, *(["self"] if "self" in parameters else [])]
        best: dict[str, Params] = {}

        @functools.wraps(func, updated=())
        def tuned(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind_partial(*args, **kwargs)
            if given := [name for name in params_dict if name in bound.arguments]:
                raise InvalidInputError(f"`{given[0]}` is tuned, so it cannot be given as well")
            bound.apply_defaults()
            values = {name: describe(bound.arguments.get(name)) for name in watched}
            if (key := repr((driver.current_index(), values))) not in best:
                signature.bind(*args, **kwargs, **tuner.configs[0])  # a bad call is no bad config
                arguments = JitArguments(*args, **kwargs)
                # Given no stream, the DSL launches on the default one, whatever torch's is.
                stream = next(iter(streams_in(arguments)), 0 if is_jit(func) else None)
                best[key] = tuner.best(arguments, stream, values)
            result = tuner.bind(*args, **kwargs, **best[key])()
            return result() if callable(result) else result

        return tuned

    return decorate

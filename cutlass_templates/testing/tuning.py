"""`tune`: the autotune loop, for any function with parameters."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from cutlass_templates import log, settings
from cutlass_templates.bench import timer
from cutlass_templates.build import files
from cutlass_templates.build.dsl import without_colours
from cutlass_templates.errors import (
    CantImplementError,
    DeviceError,
    FrozenMissError,
    InvalidInputError,
)
from cutlass_templates.runtime import driver
from cutlass_templates.testing import stored, timing
from cutlass_templates.testing.arguments import JitArguments, require_arguments
from cutlass_templates.testing.compiled import Compiled, is_jit
from cutlass_templates.testing.identity import describe
from cutlass_templates.testing.stored import Params
from cutlass_templates.testing.verification import Expectation, Snapshot
from cutlass_templates.tune.ranking import rank
from cutlass_templates.tune.result import Candidate, progress

_REASON_CHARACTERS = 400


def _configs(params_dict: Mapping[str, Iterable[Any]]) -> list[Params]:
    if not isinstance(params_dict, Mapping) or not params_dict:
        raise InvalidInputError(f"params_dict must map names to values to try, not {params_dict!r}")
    choices = []
    for name, values in params_dict.items():
        choices.append(list(values) if isinstance(values, Iterable) else [])
        if isinstance(values, str) or not choices[-1]:
            raise InvalidInputError(f"params_dict[{name!r}] must list values, and is {values!r}")
    return [dict(zip(params_dict, each, strict=True)) for each in itertools.product(*choices)]


def _reason(error: Exception) -> str:
    text = " ".join(without_colours(str(error)).split())[:_REASON_CHARACTERS]
    return text if isinstance(error, CantImplementError) else f"{type(error).__name__}: {text}"


def _finish(config: Params) -> None:
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:  # the context is lost, so no other config could run
        raise DeviceError(f"the config {config} faulted on the GPU: {error}") from error


@dataclass(frozen=True, eq=False)
class _Entrant:
    config: Params
    launch: Callable[[], Any]


class Tuner:
    """A function, the configs to try it with, and how to check and time them."""

    def __init__(
        self,
        func: Callable[..., Any],
        params_dict: Mapping[str, Iterable[Any]],
        iterations: tuple[int, int],
        reference: Callable[..., Any] | None,
        tolerances: tuple[float | None, float | None],
        cache: bool,
    ) -> None:
        timing.require_iterations(*iterations)
        if not callable(func) or not (reference is None or callable(reference)):
            raise InvalidInputError("the function to tune, and its reference, must be callable")
        rtol, atol = tolerances
        if (rtol is None) != (atol is None):
            raise InvalidInputError("give both rtol and atol, or neither")
        self.configs = _configs(params_dict)
        #: Binds arguments and a config, for a DSL function by compiling it.
        self.bind = Compiled(func).bind if is_jit(func) else partial(partial, func)
        self._func = func
        self._name = getattr(func, "__qualname__", type(func).__qualname__)
        self._iterations = iterations
        self._reference = reference
        self._tolerances = {} if rtol is None or atol is None else {"rtol": rtol, "atol": atol}
        self._cache = cache

    def best(self, arguments: JitArguments, stream: Any, key: Any) -> Params:
        """The stored winner for `key`, which describes the arguments, or else a new one."""
        if given := [name for name in self.configs[0] if name in arguments.kwargs]:
            raise InvalidInputError(f"`{given[0]}` is tuned, so it cannot be given as well")
        subject = {
            "function": describe(self._func),
            "arguments": key,
            "reference": [describe(self._reference), self._tolerances],
            "gpu": driver.describe(timing.device_for(arguments, stream).index).name,
        }
        path = stored.record_path(subject, self.configs)
        if self._cache and (found := stored.load(path, self.configs)):
            return found
        if settings.frozen():
            raise FrozenMissError(
                f"the cache has no winner for {self._name}, "
                f"and {settings.PREFIX}FROZEN forbids tuning"
            )
        if not self._cache:
            return dict(self._search(arguments, stream)[0].config)
        with files.locked(path.parent.name):
            if found := stored.load(path, self.configs):
                return found
            ranking = self._search(arguments, stream)
            # A config that found the GPU's memory full deserves its chance next time.
            if not any("OutOfMemoryError" in (each.rejection or "") for each in ranking):
                stored.save(path, subject, ranking)
        return dict(ranking[0].config)

    def _search(self, arguments: JitArguments, stream: Any) -> list[Candidate]:
        """The winner first, and the rejected last."""
        rejected: list[Candidate] = []

        def reject(config: Params, reason: str) -> None:
            log.logger().info("%s skips %s: %s", self._name, config, reason)
            rejected.append(Candidate(config, rejection=reason))

        def time(runners: Sequence[_Entrant], _rounds: int) -> dict[_Entrant, timer.Timing]:
            snapshot.restore()
            times = timer.measure_calls({x: x.launch for x in runners}, *self._iterations)
            for idle in (x for x in runners if x not in times):
                reject(idle.config, timer.NO_WORK)
            return times

        with (
            timer.gpu_lock(),
            timing.launching_on(stream, arguments),
            progress(f"tuning {self._name}", len(self.configs) + 1) as advance,
            Snapshot(arguments) as snapshot,
        ):
            expectation = self._reference and Expectation(
                self._reference, arguments, snapshot, self._tolerances
            )
            entrants = []
            for config in self.configs:
                snapshot.restore()
                outcome = self._try(config, arguments, expectation)
                if isinstance(outcome, str):
                    reject(config, outcome)
                else:
                    entrants.append(outcome)
                advance()
            ranking = rank(entrants, time, lambda x, reason: reject(x.config, reason))
        if not ranking:
            reasons = "".join(f"\n  {each.config}: {each.rejection}" for each in rejected)
            raise CantImplementError(f"no config works for {self._name}:{reasons}")
        log.counters["tuned"] += 1
        log.logger().info("tuned %s: %s, %.2f us", self._name, ranking[0][0].config, ranking[0][1])
        return [*(Candidate(x.config, time_us=us) for x, us in ranking), *rejected]

    def _try(
        self, config: Params, arguments: JitArguments, expectation: Expectation | None
    ) -> _Entrant | str:
        """Compiles a config and runs it once. Returns it, or the reason why it is rejected."""
        if expectation:
            expectation.poison()
        _finish(config)
        try:
            launch = self.bind(*arguments.args, **arguments.kwargs, **config)
            if callable(result := launch()):
                launch, result = result, result()
        except NotImplementedError:
            raise
        except Exception as error:  # each compiler has errors of its own
            _finish(config)
            return _reason(error)
        _finish(config)
        return (expectation and expectation.mismatch(result)) or _Entrant(config, launch)


def tune(
    func: Callable[..., Any],
    params_dict: Mapping[str, Iterable[Any]],
    kernel_arguments: JitArguments | None = None,
    warmup_iterations: int = 10,
    iterations: int = 100,
    stream: Any = None,
    *,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    cache: bool = True,
) -> Params:
    """The fastest combination of parameters. The arguments' tensors are left as they were.

    Args:
        func: Is called with the arguments and one value of each parameter. It launches the work,
            or returns a function of no arguments that does.
        params_dict: The values to try, by the parameter's name.
        stream: The one that the work goes to. The default is torch's current stream.
        reference: Does the same job in torch, on the same arguments. A config is skipped unless
            it leaves and returns the same values, within `rtol` and `atol`.
        cache: Keep the winner on disk.
    """
    given = JitArguments() if kernel_arguments is None else kernel_arguments
    arguments = require_arguments("kernel_arguments", given)
    tuner = Tuner(
        func, params_dict, (warmup_iterations, iterations), reference, (rtol, atol), cache
    )
    return tuner.best(arguments, stream, describe([arguments.args, arguments.kwargs]))

"""An assertion for device code, and a sampler for large parametrised tests."""

import functools
import inspect
import random
import re
from collections.abc import Callable
from typing import Any

from cutlass_templates.build.dsl import find_any_dsl
from cutlass_templates.errors import InvalidInputError

_Test = Callable[..., Any]


def assert_(cond: Any, msg: str | None = None) -> None:
    """In a DSL kernel, each thread whose `cond` is false prints the message and ends the kernel.

    A condition that is known at compile time raises AssertionError then.
    """
    if isinstance(cond, int):
        if not cond:
            raise AssertionError(msg or "assertion failed")
        return
    find_any_dsl()
    import cutlass
    from cutlass import cute
    from cutlass._mlir.dialects import llvm

    def fail() -> None:
        text = re.sub(r"[{}]", "|", msg or "").replace("%", "%%")  # none is a field to fill
        cute.printf(f"assertion failed: {text}")
        # `cute.arch.inline_ptx` would need DSL 4.6.
        llvm.inline_asm(None, [], "trap;", "", has_side_effects=True)

    cutlass.if_generate(cutlass.not_(cutlass.Boolean(cond)), fail)


def _is_selected_by_name(request: Any) -> bool:
    name = request.node.name
    named = {arg.rpartition("::")[2] for arg in request.config.args if "::" in arg}
    expression = re.sub(r"\bnot\s+(\([^)]*\)|\S+)", " ", request.config.getoption("keyword") or "")
    words = set(re.findall(r"[^\s()]+", expression.lower())) - {"and", "or"}
    return bool(named & {name, name.partition("[")[0]}) or any(x in name.lower() for x in words)


def sample_pytest(rand_cfg: tuple[int, float] | None = None) -> Callable[[_Test], _Test]:
    """Decorates a parametrised test, so that a seeded share of its cases run.

    `rand_cfg` is (seed, ratio), or None to run all. A case's fate rests on the seed and its own
    name alone. One that the command line selects by name, with `::` or `-k`, always runs.
    """
    if rand_cfg is None:
        return lambda test: test
    try:
        seed, ratio = rand_cfg
        is_share = 0 <= ratio <= 1
    except (TypeError, ValueError):
        is_share = False
    if not is_share:
        raise InvalidInputError(
            f"expected (seed, ratio) with a ratio from 0 to 1, not {rand_cfg!r}"
        )

    def decorate(test: _Test) -> _Test:
        signature = inspect.signature(test)
        wants_request = "request" in signature.parameters

        @functools.wraps(test)
        def sampled(*args: Any, **kwargs: Any) -> Any:
            request = kwargs["request"] if wants_request else kwargs.pop("request")
            is_drawn = random.Random(f"{seed} {request.node.name}").random() < ratio
            if not is_drawn and not _is_selected_by_name(request):
                import pytest

                pytest.skip(f"not in the sample of {ratio:.0%} with seed {seed}")
            return test(*args, **kwargs)

        if not wants_request:
            fixture = inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY)
            parameters = sorted([*signature.parameters.values(), fixture], key=lambda x: x.kind)
            sampled.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return sampled

    return decorate

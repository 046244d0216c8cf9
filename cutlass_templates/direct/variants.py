"""The variants of `ct.gemm` whose products take more than A and B."""

from collections.abc import Callable
from typing import Any

from cutlass_templates.direct.call import run_call
from cutlass_templates.errors import InvalidInputError


def _accumulation(fast_accum: object) -> tuple[tuple[str, Any], ...]:
    if not isinstance(fast_accum, bool):
        raise InvalidInputError(f"fast_accum must be True or False, not {fast_accum!r}")
    return (("fast_accum", fast_accum),)


def fp8_gemm(
    a: Any,
    b: Any,
    epilogue: str | Callable[..., Any] | None = None,
    *,
    a_blocks: Any = None,
    b_blocks: Any = None,
    fast_accum: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    stream: Any = None,
    **inputs: Any,
) -> Any:
    """`gemm`, with the choices that only fp8 has. Other scales belong in the epilogue.

    Args:
        a_blocks: fp32 of (m, ceil(k / 128)): a scale for each 128 values of a row of `a`.
        b_blocks: fp32 of (ceil(k / 128), n) or (ceil(k / 128), ceil(n / 128)): the same for each
            column of `b`, or for each 128 columns.
        fast_accum: Leave the sums in the tensor cores, which keep about 14 bits. Otherwise they
            are promoted to fp32 after each 128 of k.
    """
    if (a_blocks is None) != (b_blocks is None):
        raise InvalidInputError("give both a_blocks and b_blocks, or neither")
    extras = {} if a_blocks is None else {"a_blocks": a_blocks, "b_blocks": b_blocks}
    variant = _accumulation(fast_accum)
    return run_call(a, b, epilogue, out, out_dtype, stream, inputs, extras, variant)


def grouped_gemm(
    a: Any,
    b: Any,
    offsets: Any,
    epilogue: str | Callable[..., Any] | None = None,
    *,
    fast_accum: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    stream: Any = None,
    **inputs: Any,
) -> Any:
    """`gemm` for a mixture of experts: each group of the rows of `a` meets its own matrix of `b`.

    Args:
        a: (m, k). Or a pair `(tokens, indices)`, with m indices of int32, for `tokens[indices]`,
            which is never stored. An index that is out of range gives a row of zeros.
        b: (groups, k, n), or a gated pair of those. If it is (k, n), the groups cut k and the
            result is (groups, m, n), as for the gradients of the weights.
        offsets: int32 of (groups,), on the GPU: where each group ends. A group may be empty. Rows
            past the last offset are not written.
        fast_accum: As for `fp8_gemm`.
        inputs: The epilogue's. An `[n]` input of (groups, 1, n) has a row for each group.
    """
    extras = {"offsets": offsets}
    grouping: tuple[str, ...] = ()
    if isinstance(a, tuple | list):
        if len(a) != 2:
            raise InvalidInputError("a must be a matrix, or a pair of tokens and indices")
        (a, extras["indices"]), grouping = a, ("gathered",)
    variant = (("grouped", True), ("_grouping", grouping), *_accumulation(fast_accum))
    return run_call(a, b, epilogue, out, out_dtype, stream, inputs, extras, variant)

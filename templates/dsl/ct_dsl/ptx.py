"""Inline PTX, for instructions on raw addresses and on tensor maps that the launcher encodes."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, Uint16, Uint32
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

CONSTRAINTS = {Boolean: "b", Uint16: "h", Int32: "r", Uint32: "r", Int64: "l", Float32: "f"}


def inline(
    text: str,
    values: Sequence[ir.Value],
    constraints: Sequence[str],
    results: Sequence[ir.Type],
    is_pure: bool = False,
) -> list[ir.Value]:
    """Statements that are not pure keep their order, among themselves and with barriers."""
    several = len(results) > 1
    kind = llvm.StructType.get_literal(results) if several else next(iter(results), None)
    clobbers = [] if is_pure else ["~{memory}"]
    made = llvm.inline_asm(
        kind, values, text, ",".join([*constraints, *clobbers]), has_side_effects=not is_pure
    )
    if several:
        return [llvm.extractvalue(each, made, [i]) for i, each in enumerate(results)]
    return [made] * len(results)


def asm(text: str, *args: Any, results: Sequence[type] = (), is_pure: bool = False) -> list[Any]:
    """`$0`, `$1` and so on name the results, then the arguments. An int takes 32 bits."""
    args = tuple(Uint32(each) if type(each) is int else each for each in args)
    constraints = [f"={CONSTRAINTS[x]}" for x in results] + [CONSTRAINTS[type(x)] for x in args]
    values = [each.ir_value() for each in args]
    made = inline(text, values, constraints, [each.mlir_type for each in results], is_pure)
    return [kind(value) for kind, value in zip(results, made, strict=True)]


def pure(result: type, text: str, *args: Any) -> Any:
    return asm(text, *args, results=[result], is_pure=True)[0]


def asm_if(condition: Any, text: str, *args: Any) -> None:
    """A predicate, unlike a branch, cannot lead the compiler to split a warp."""
    if condition is True:
        asm(text, *args)
    elif condition is not False:
        asm(f"@${len(args)} {text}", *args, Boolean(condition))


def tma_load(
    target: Uint32, tensor_map: Int64, corner: Sequence[Any], barrier: Uint32, when: Any = True
) -> None:
    text = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
    asm_if(when, text + " [$0], [$1, {$2, $3, $4}], [$5];", target, tensor_map, *corner, barrier)


def tma_multicast(
    target: Uint32, tensor_map: Int64, corner: Sequence[Any], barrier: Uint32, receivers: int
) -> None:
    asm(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [$0], [$1, {$2, $3, $4}], [$5], $6;",
        *(target, tensor_map, *corner, barrier, Uint16(receivers)),
    )


def tma_store(tensor_map: Int64, corner: Sequence[Any], source: Uint32, when: Any) -> None:
    text = "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [$0, {$1, $2, $3}], [$4];"
    asm_if(when, text, tensor_map, *corner, source)

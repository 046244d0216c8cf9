"""Makes a kernel one that the package's launcher can find in a cubin."""

from collections.abc import Callable
from typing import Any

from cutlass._mlir import ir

_REFERENCES = ("callee", "kernel_name")


def named(name: str) -> Callable[[Any], Any]:
    """The DSL adds `_0` to the name, which `drop_suffix` takes off again."""

    def decorate(kernel: Any) -> Any:
        kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
        return kernel

    return decorate


def drop_suffix(name: str) -> None:
    """Renames the kernel that the host function being traced has just launched."""

    def rename(op: ir.Operation) -> ir.WalkResult:
        if op.name == "cuda.kernel":
            ir.SymbolTable.set_symbol_name(op, name)
        for key in _REFERENCES:
            if key in op.attributes:
                module, _ = ir.SymbolRefAttr(op.attributes[key]).value
                op.attributes[key] = ir.SymbolRefAttr.get([module, name])
        return ir.WalkResult.ADVANCE

    ir.InsertionPoint.current.block.owner.operation.parent.walk(rename)

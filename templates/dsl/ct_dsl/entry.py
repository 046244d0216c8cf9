"""Makes a kernel one that the package's launcher can find in a cubin."""

from collections.abc import Callable
from typing import Any

from cutlass._mlir import ir


def named(name: str) -> Callable[[Any], Any]:
    """The DSL adds `_0` to the name, which `drop_suffix` takes off again."""

    def decorate(kernel: Any) -> Any:
        kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
        return kernel

    return decorate


def drop_suffix(name: str) -> None:
    """Renames the kernel that the host function being traced has just launched.

    It goes by the attributes' text, since the operations that hold them differ between releases.
    """

    def rename(op: ir.Operation) -> ir.WalkResult:
        for key in ("sym_name", "callee", "kernel_name"):
            if key in op.attributes and f"{name}_0" in (text := str(op.attributes[key])):
                op.attributes[key] = ir.Attribute.parse(text.replace(f"{name}_0", name))
        return ir.WalkResult.ADVANCE

    ir.InsertionPoint.current.block.owner.operation.parent.walk(rename)

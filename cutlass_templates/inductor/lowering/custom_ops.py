"""Defines an operator that Inductor lowers to a plain Python call."""

from collections.abc import Callable
from typing import Any

import torch

from cutlass_templates import compat
from cutlass_templates.compat import config, extern_kernels, pytree, register_lowering

_library = torch.library.Library("cutlass_templates", "DEF")


def with_import(call: Any) -> None:
    """Makes the code that holds this call import us, since a new process may run it unprepared."""
    generate = call.codegen

    def codegen(wrapper: Any) -> None:
        wrapper.add_import_once("import cutlass_templates; cutlass_templates.register_ops()")
        generate(wrapper)

    call.codegen = codegen


def define(
    name: str,
    returns: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    more: str = "",
    embed: Callable[..., Any] = lambda *_, **__: None,
) -> Any:
    """An operator for a task's node in an FX graph, which C++ wrappers call too.

    `embed` lowers the node to C++ instead, or else gives None.
    """
    schema = f"{name}(str spec, Tensor[] inputs{more}) -> {returns}"
    _library.define(schema, tags=[torch.Tag.needs_exact_strides])
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cutlass_templates::{name}", fake)
    setattr(extern_kernels, run.__name__, run)
    op = getattr(torch.ops.cutlass_templates, name).default

    def lower(*args: Any, **kwargs: Any) -> Any:
        if (embedded := embed(*args, **kwargs)) is not None:
            return embedded
        outputs = compat.FallbackKernel.create(op, *args, **kwargs)
        if outputs is None:
            return None
        if not config.cpp_wrapper:
            # torch's dispatcher would cost the host several times what the launch does.
            first = pytree.tree_leaves(outputs)[0]  # from torch 2.14 on, a lone one is the call
            call = first if isinstance(first, compat.FallbackKernel) else first.inputs[0]
            call.set_python_kernel_name(f"extern_kernels.{run.__name__}")
            with_import(call)
        return pytree.tree_map(compat.TensorBox.create, outputs)

    register_lowering(op, type_promotion_kind=None)(lower)
    return op

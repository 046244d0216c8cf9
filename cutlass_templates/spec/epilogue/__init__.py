"""The epilogue's IR and its expression language."""

from cutlass_templates.spec.epilogue.ir import Epilogue, Input, Node

#: Pickled requests name these here.
__all__ = ["Epilogue", "Input", "Node"]

"""What each operand format does with torch tensors: binding, test inputs, reference, baseline."""

from cutlass_templates.errors import CantImplementError
from cutlass_templates.runtime.formats.block_scaled import BlockScaledOperands
from cutlass_templates.runtime.formats.dense import Operands
from cutlass_templates.runtime.formats.grouped import GroupedOperands
from cutlass_templates.runtime.formats.grouped_along_k import AlongKOperands
from cutlass_templates.runtime.formats.normed import NormedOperands
from cutlass_templates.runtime.formats.quantized import QuantizedOperands
from cutlass_templates.runtime.formats.summed import SummedOperands
from cutlass_templates.runtime.formats.two_four import TwoFourOperands
from cutlass_templates.spec.formats import (
    BlockScaled,
    Dense,
    Format,
    Grouped,
    GroupedAlongK,
    Normed,
    Summed,
    TwoFour,
)
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.quantization import Quantized

__all__ = ["Operands", "operands_of"]

_CLASSES: dict[type[Format], type[Operands]] = {
    Dense: Operands,
    TwoFour: TwoFourOperands,
    BlockScaled: BlockScaledOperands,
    Grouped: GroupedOperands,
    GroupedAlongK: AlongKOperands,
    Normed: NormedOperands,
    Quantized: QuantizedOperands,
    Summed: SummedOperands,
}


def operands_of(problem: GemmProblem) -> Operands:
    if len(problem.formats) > 1:
        needs = " and ".join(each.feature.value for each in problem.formats if each.feature)
        raise CantImplementError(f"no kernel can {needs} at once")
    return _CLASSES[type(problem.format)](problem)

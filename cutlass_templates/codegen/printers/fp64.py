"""Prints the epilogue of an fp64 problem as one scalar C++ function, with no approximation."""

import math

from cutlass_templates.spec.epilogue.ir import Node
from cutlass_templates.spec.problem import GemmProblem

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "div_rn": "/",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
    "logical_and": "&&",
    "logical_or": "||",
    "logical_xor": "!=",
}
#: Any other primitive is the C function of its name.
_FORMS = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _OPERATORS.items()},
    "min": "ct::fp64::min({}, {})",
    "max": "ct::fp64::max({}, {})",
    "sign": "ct::fp64::sign({})",
    "neg": "-{}",
    "abs": "fabs({})",
    "round": "rint({})",
    "rsqrt": "1.0 / sqrt({})",
    "sigmoid": "1.0 / (1.0 + exp(-{}))",
    "bf16": "ct::round_to_bf16(float({}))",
    "fp16": "ct::round_to_fp16(float({}))",
    "fp32": "float({})",
    "logical_not": "!{}",
    "where": "{} ? {} : {}",
}


def _leaf(node: Node) -> str:
    if node.op != "const":
        return f"in_{node.text}" if node.op == "input" else node.text
    value = float(node.text)
    text = repr(abs(value)) if math.isfinite(value) else "double(NAN)"
    text = "double(INFINITY)" if math.isinf(value) else text
    return f"(-{text})" if math.copysign(1, value) < 0 else text


def print_wide_epilogue(problem: GemmProblem) -> str:
    """As `print_epilogue`, but all doubles. It needs collective/values.cuh."""
    names: list[str] = []
    lines: list[str] = []
    for node in problem.graph.nodes:
        names.append(f"v{len(lines)}" if node.args else _leaf(node))
        if args := [names[arg] for arg in node.args]:
            form = _FORMS.get(node.op)
            text = form.format(*args) if form else f"{node.op}({', '.join(args)})"
            lines.append(f"const {'bool' if node.is_bool else 'double'} {names[-1]} = {text};")
    results = zip(problem.outputs, problem.graph.outputs, strict=True)
    lines += [f"{output.field} = {names[index]};" for output, index in results]
    inputs = [x.field for x in problem.inputs if x.role == "input"]
    parameters = [f"double {each}" for each in (*problem.graph.products, *inputs)]
    parameters += [f"double& {each.field}" for each in problem.outputs]
    body = "".join(f"  {line}\n" for line in lines)
    return f"CT_INLINE void epilogue({', '.join(parameters)}) {{\n{body}}}"

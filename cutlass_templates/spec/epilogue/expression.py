"""Epilogues as text. `parse` never evaluates its input, and reads back what `unparse` writes."""

import ast
import difflib
import keyword
import math
import re
import sys
import warnings
from functools import lru_cache

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.epilogue import functions
from cutlass_templates.spec.epilogue.domains import REDUCED
from cutlass_templates.spec.epilogue.ir import (
    COLUMNS,
    GATED,
    HEAD_SUM,
    PLAIN,
    SWAP,
    Builder,
    Epilogue,
    Norm,
    Operand,
    constant_text,
)
from cutlass_templates.spec.epilogue.ops import OPS, REDUCTIONS

MAX_LENGTH = 16_384
MAX_DEPTH = 64

_SYMBOLS = {name: op.symbol for name, op in OPS.items() if op.symbol}


def _operator_type(symbol: str) -> type[ast.AST]:
    node = ast.parse(f"x {symbol} y", mode="eval").body
    return next(type(x) for x in ast.iter_child_nodes(node) if not isinstance(x, ast.Name))


_OPERATORS = {_operator_type(symbol): name for name, symbol in _SYMBOLS.items()}
_CONSTANTS = {"inf": math.inf, "nan": math.nan}
_MAX_FP32 = 3.4e38
_NORM_FORM = (
    "a norm is the first statement, as in `a = rms_norm(a, gain[k], 1e-6)`; "
    "its gain may also be `1 + gain[k]`, or 1"
)
#: These are the other arguments of a call, so no input can be passed under their names.
_RESERVED = re.compile(r"a|b|epilogue|out|out_dtype|stream")


def check_input_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name):
        raise InvalidInputError(f"{name!r} is not a name of up to 64 ASCII letters and digits")
    if _RESERVED.fullmatch(name) or name in (*PLAIN, *GATED, *_CONSTANTS, *keyword.kwlist):
        raise InvalidInputError(f"`{name}` is reserved, and cannot name an epilogue input")
    return name


def _whole(node: ast.expr) -> int:
    if not isinstance(node, ast.Constant) or type(node.value) is not int:
        raise InvalidInputError(f"`{_shorten(ast.unparse(node))}` must be a whole number")
    return node.value


def _norm(call: ast.Call) -> Norm:
    def number(node: ast.expr) -> float:
        match node:
            case ast.Constant(value=int() | float() as value) if value <= _MAX_FP32:
                return float(constant_text(value))
        raise InvalidInputError(_NORM_FORM)

    if call.keywords or len(call.args) != 3 or ast.unparse(call.args[0]) != "a":
        raise InvalidInputError(_NORM_FORM)
    gain, offset, eps = call.args[1], 0.0, number(call.args[2])
    if isinstance(gain, ast.BinOp) and isinstance(gain.op, ast.Add):
        gain, added = sorted((gain.left, gain.right), key=lambda x: isinstance(x, ast.Constant))
        offset = number(added)
    match gain:
        case ast.Subscript(value=ast.Name(id=name), slice=ast.Name(id="k")):
            return Norm(check_input_name(name), offset, eps)
        case ast.Constant(value=1) if not offset:
            return Norm(None, 0.0, eps)
    raise InvalidInputError(_NORM_FORM)


class _Parser:
    def __init__(self, is_fp64: bool) -> None:
        self.builder = Builder(is_fp64)
        self.locals: dict[str, Operand] = {}

    def program(self, statements: list[ast.stmt]) -> Epilogue:
        for statement in statements[:-1]:
            match statement:
                case ast.Assign(
                    targets=[ast.Name(id="a")], value=ast.Call(func=ast.Name(id="rms_norm")) as call
                ) if statement is statements[0]:
                    self.builder.norm = _norm(call)
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self.locals[name] = self.operand(value, 0)
                case _:
                    raise InvalidInputError("only `name = value` may come before the result")
        match statements[-1:]:
            case [ast.Expr(value=ast.Tuple(elts=results))]:
                return self.builder.finish([self.operand(result, 0) for result in results])
            case [ast.Expr(value=result)]:
                return self.builder.finish([self.operand(result, 0)])
        raise InvalidInputError("it must end with an expression")

    def operand(self, node: ast.expr, depth: int) -> Operand:
        if depth > MAX_DEPTH:
            raise InvalidInputError(f"it nests more than {MAX_DEPTH} deep")

        def apply(name: str, *args: ast.expr) -> Operand:
            operands = [self.operand(arg, depth + 1) for arg in args]
            return functions.call(self.builder, name, *operands)

        match node:
            case ast.Constant(value=int() | float() as number):
                return float(number) if number <= sys.float_info.max else math.inf
            case ast.Name(id=name):
                return self.name(name)
            case ast.Subscript(value=ast.Name(id=name), slice=index):
                parts = index.elts if isinstance(index, ast.Tuple) else [index]
                kind = ",".join(map(ast.unparse, parts)).replace(" ", "")
                return self.builder.input(check_input_name(name), kind or "()")
            case ast.UnaryOp(op=ast.UAdd(), operand=inner):
                return self.operand(inner, depth + 1)
            case ast.UnaryOp(op=ast.USub(), operand=inner):
                value = self.operand(inner, depth + 1)
                return -value if isinstance(value, float) else self.builder.op("neg", value)
            case ast.UnaryOp(op=ast.Invert(), operand=inner):
                return apply("logical_not", inner)
            case ast.Compare(
                left=ast.BinOp(left=ast.Name(id="n"), op=ast.Mod(), right=period),
                ops=[ast.Lt()],
                comparators=[limit],
            ):
                return self.builder.columns(_whole(period), _whole(limit))
            case ast.Call(
                func=ast.Name(id="sum"),
                args=[terms, ast.BinOp(left=ast.Name(id="n"), op=ast.FloorDiv(), right=head)],
                keywords=[],
            ):
                return self.builder.head_sum(self.operand(terms, depth + 1), _whole(head))
            case ast.Call(func=ast.Name(id="swap"), args=args, keywords=named):
                if named or len(args) != 3:
                    raise InvalidInputError("write swap(x, distance, head), as in swap(x, 64, 128)")
                return self.builder.swap(self.operand(args[0], depth + 1), *map(_whole, args[1:]))
            case ast.Call(func=ast.Name(id="rms_norm")):
                raise InvalidInputError(_NORM_FORM)
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], left, right)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=named) if name in REDUCTIONS:
                if named or len(args) != 2 or (axis := ast.unparse(args[1])) not in REDUCED:
                    raise InvalidInputError(
                        f"write {name}(x, n) for one value a row, or {name}(x, m) for one a column"
                    )
                return self.builder.reduce(name, self.operand(args[0], depth + 1), axis)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                if name not in functions.FUNCTIONS:
                    near = difflib.get_close_matches(
                        name, sorted({*functions.FUNCTIONS, *REDUCTIONS}), 1
                    )
                    hint = f"; did you mean `{near[0]}`?" if near else ""
                    raise InvalidInputError(f"there is no function `{name}`{hint}")
                return apply(name, *args)
        raise InvalidInputError(f"`{_shorten(ast.unparse(node))}` is not allowed in an epilogue")

    def name(self, name: str) -> Operand:
        if name in self.locals:
            return self.locals[name]
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in (*PLAIN, *GATED):
            return self.builder.product(name)
        return self.builder.input(check_input_name(name), "")


def _shorten(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."


@lru_cache(maxsize=1024)
def parse(text: str, is_fp64: bool = False) -> Epilogue:
    try:
        if len(text) > MAX_LENGTH:
            raise InvalidInputError(f"it is longer than {MAX_LENGTH} characters")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text.strip())
        return _Parser(is_fp64).program(tree.body)
    except SyntaxError as error:
        reason = error.msg
    except (RecursionError, MemoryError):
        reason = f"it nests more than {MAX_DEPTH} deep"
    except ValueError as error:
        reason = str(error)
    raise InvalidInputError(f"bad epilogue {_shorten(text)!r}: {reason}")


@lru_cache(maxsize=1024)
def unparse(epilogue: Epilogue) -> str:
    """The graph's canonical text. Shared and deeply nested values get names of their own."""
    inputs = {each.name: each for each in epilogue.inputs}
    prefix = "t"
    while any(re.fullmatch(rf"{prefix}\d+", name) for name in inputs):
        prefix += "t"
    statements: list[str] = []
    texts: list[str] = []
    needs_brackets: list[bool] = []
    depths: list[int] = []
    for node, uses in zip(epilogue.nodes, epilogue.uses, strict=True):
        if node.op == COLUMNS:
            text = "n % {} < {}".format(*node.numbers)
        elif node.op == HEAD_SUM:
            text = f"sum({texts[node.args[0]]}, n // {node.text})"
        elif node.op == SWAP:
            text = "swap({}, {}, {})".format(texts[node.args[0]], *node.numbers)
        elif not node.args:
            text = str(inputs[node.text]) if node.op == "input" else node.text
        elif node.op in REDUCTIONS:
            text = f"{node.op}({texts[node.args[0]]}, {node.text})"
        elif node.op in _SYMBOLS:
            sides = (f"({texts[arg]})" if needs_brackets[arg] else texts[arg] for arg in node.args)
            text = f" {_SYMBOLS[node.op]} ".join(sides)
        else:
            text = f"{node.op}({', '.join(texts[arg] for arg in node.args)})"
        depth = 1 + max((depths[arg] for arg in node.args), default=0)
        brackets = node.op in (*_SYMBOLS, COLUMNS) or text.startswith("-")
        if node.args and (uses > 1 or depth >= MAX_DEPTH // 2):
            name = f"{prefix}{len(statements)}"
            statements.append(f"{name} = {text}")
            text, depth, brackets = name, 0, False
        texts.append(text)
        needs_brackets.append(brackets)
        depths.append(depth)
    if norm := epilogue.norm:
        gain = f"{norm.gain}[k]" + f" + {norm.offset}" * bool(norm.offset) if norm.gain else 1
        statements.insert(0, f"a = rms_norm(a, {gain}, {norm.eps})")
    return "; ".join([*statements, ", ".join(texts[index] for index in epilogue.outputs)])

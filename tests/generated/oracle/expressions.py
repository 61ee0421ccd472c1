"""TVMScript expressions as checked Python, with their types and what they depend on."""

import ast
from typing import NamedTuple

from tests.generated.oracle.arithmetic import FUNCTIONS, is_float

RUN_TIME = frozenset(["depends on an argument"])
STEERED = frozenset(["depends on a table or a run-time stride"])

_SYMBOLS = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"},
    **{ast.LShift: "<<", ast.RShift: ">>", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.And: "&", ast.Or: "|"},  # TensorIR may evaluate both sides
}
_TEMPLATES = {
    **{op: f"result({{0}} {op} {{1}}, {{type}})" for op in "+-*"},
    **{op: f"({{0}} {op} {{1}})" for op in "&|^"},
    "//": "divide('floordiv', {0}, {1}, {type})",
    "%": "divide('floormod', {0}, {1}, {type})",
    "truncdiv": "divide('truncdiv', {0}, {1}, {type})",
    "truncmod": "divide('truncmod', {0}, {1}, {type})",
    "<<": "shift('shift_left', {0}, {1}, {type})",
    ">>": "shift('shift_right', {0}, {1}, {type})",
    "min": "extreme('min', {0}, {1})",
    "max": "extreme('max', {0}, {1})",
}
_TESTS = {"isnan": "math.isnan", "isinf": "math.isinf", "isfinite": "math.isfinite"}


class Value(NamedTuple):
    code: str
    dtype: str | None  # None for a bare integer, which takes the type of what it meets
    traits: frozenset = frozenset()


def _made_of(code, dtype, *parts):
    return Value(code, dtype, frozenset().union(*(part.traits for part in parts)))


def _common_type(*values):
    """Mixed types are not read, so that nothing rests on TVM's rules of promotion."""
    dtypes = {value.dtype for value in values}
    if dtypes <= {None, "int32", "int64"}:
        return "int64" if "int64" in dtypes else "int32"
    if len(dtypes) > 1:
        raise TypeError(f"mixed types: {values}")
    return dtypes.pop()


class Expressions:
    def __init__(self):
        self.variables, self.buffers = {}, {}  # the latter to their types
        self.units = []  # the variables of the open threadIdx loops

    def cell(self, node):
        name = node.value.id
        indices = [self.value(index) for index in getattr(node.slice, "elts", [node.slice])]
        cell = _made_of(f"{name}.cell({', '.join(index.code for index in indices)})", "", *indices)
        return cell.code, cell.traits

    def value(self, node):
        match node:
            case ast.Constant(value=int()):
                return Value(str(node.value), None)
            case ast.Name():
                return self.variables[node.id]
            case ast.Subscript():
                name, (cell, traits) = node.value.id, self.cell(node)
                traits |= RUN_TIME | STEERED
                return Value(f"{name}.read({cell})", self.buffers[name], traits)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
                return Value(f"({ast.literal_eval(node)})", None)
            case ast.UnaryOp(op=ast.Not()):
                operand = self.value(node.operand)
                return _made_of(f"(not {operand.code})", "bool", operand)
            case ast.BinOp():
                return self.binary(_SYMBOLS[type(node.op)], node.left, node.right)
            case ast.BoolOp():
                parts = [self.value(part) for part in node.values]
                code = _SYMBOLS[type(node.op)].join(part.code for part in parts)
                return _made_of(f"({code})", "bool", *parts)
            case ast.Compare(ops=[op], comparators=[right]):
                a, b = self.value(node.left), self.value(right)
                _common_type(a, b)
                return _made_of(f"({a.code} {_SYMBOLS[type(op)]} {b.code})", "bool", a, b)
            case ast.Call():
                return self.call(node.func.attr, node.args)
        raise NotImplementedError(ast.unparse(node))

    def binary(self, op, left, right):
        a, b = self.value(left), self.value(right)
        dtype = _common_type(a, b)
        value = _made_of(_TEMPLATES[op].format(a.code, b.code, type=repr(dtype)), dtype, a, b)
        if op == "*" and a.dtype and b.dtype and value.traits & RUN_TIME:
            return value._replace(traits=value.traits | STEERED)
        return value

    def call(self, name, args):
        if name in _TEMPLATES:
            return self.binary(name, *args)
        if name == "Cast":
            dtype, value = args[0].value, self.value(args[1])
            return _made_of(f"cast({value.code}, {dtype!r})", dtype, value)
        if is_float(name) or name.startswith(("int", "uint")):
            return Value(f"cast({ast.literal_eval(args[0])}, {name!r})", name)
        values = [self.value(arg) for arg in args]
        codes = [value.code for value in values]
        if name in ("if_then_else", "Select"):
            code = "({1} if {0} else {2})" if name == "if_then_else" else "({2}, {1})[{0}]"
            return _made_of(code.format(*codes), _common_type(*values[1:]), *values)
        if name in _TESTS:
            return _made_of(f"{_TESTS[name]}({codes[0]})", "bool", *values)
        if name in FUNCTIONS:
            code = f"function({name!r}, {', '.join(codes)})"
            return _made_of(code, _common_type(*values), *values)
        raise NotImplementedError(f"T.{name}")

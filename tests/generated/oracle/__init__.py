"""The serial reading of TVMScript, from its text: neither the compiler nor TVM has a part in it.

The statements become Python whose every operation is checked. A program that breaks a promise, or
whose result would depend on how floats are rounded, raises `Undefined`.
"""

import ast
import contextlib
import itertools
import math

import numpy as np

from tests.generated.oracle import arithmetic, memory
from tests.generated.oracle.arithmetic import Undefined
from tests.generated.oracle.expressions import RUN_TIME, STEERED, Expressions, Value

__all__ = ["Undefined", "run_in_order"]


def run_in_order(statements, arguments):
    """The arguments, arrays and NumPy scalars by name, as the statements leave them."""
    position, translator = memory.Position(), _Translator()
    names = {**vars(arithmetic), "Tile": memory.Tile, "product": itertools.product}
    names |= {"here": position, "inf": math.inf, "nan": math.nan}
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            names[name] = memory.Argument(name, value, position)
            translator.buffers[name] = value.dtype.name
        else:
            names[name] = value.item()
            translator.variables[name] = Value(name, value.dtype.name, RUN_TIME)
    tree = ast.parse(statements)
    translator.body(tree.body)
    with np.errstate(all="ignore"):
        exec("\n".join(translator.lines), names)
    return {
        name: np.array(names[name].cells, value.dtype).reshape(value.shape)
        for name, value in arguments.items()
        if isinstance(value, np.ndarray)
    }


def _called(node):
    return ast.unparse(node.func).removeprefix("T.") if isinstance(node, ast.Call) else ""


def _update_of(target, value):
    """The operation, if the value is the target combined with something else in any order."""
    text, name = ast.unparse(target), target.value.id
    op = type(value.op).__name__ if isinstance(value, ast.BinOp) else _called(value)
    sides = (
        [value.left, value.right] if isinstance(value, ast.BinOp) else getattr(value, "args", [])
    )
    others = [side for side in sides if ast.unparse(side) != text]
    if op == "Sub" and sides[0] not in others:
        op = "Add"
    alone = len(others) == 1 and all(getattr(x, "id", "") != name for x in ast.walk(others[0]))
    return op if alone and op in ("Add", "BitAnd", "BitOr", "BitXor", "min", "max") else ""


def _names(target):
    return [name.id for name in getattr(target, "elts", [target])]


class _Translator(Expressions):
    def __init__(self):
        super().__init__()
        self.lines, self.depth, self.groups = [], 0, []
        self.reduction_axes, self.in_copy = [], False

    def line(self, text):
        self.lines.append(" " * self.depth + text)

    @contextlib.contextmanager
    def under(self, heading):
        self.line(heading + ":")
        self.depth += 1
        self.line("pass")
        yield
        self.depth -= 1

    def body(self, statements):
        for position, node in enumerate(statements):
            if isinstance(node, ast.Expr) and _called(node.value) == "where":
                with self.under(f"if {self.value(node.value.args[0]).code}"):
                    return self.body(statements[position + 1 :])
            self.statement(node)

    def statement(self, node):
        match node:
            case ast.For():
                self.loop(node)
            case ast.While():
                with self.under(f"while {self.value(node.test).code}"):
                    self.line("here.count_step()")
                    self.body(node.body)
            case ast.If():
                with self.under(f"if {self.value(node.test).code}"):
                    self.body(node.body)
                with self.under("else"):
                    self.body(node.orelse)
            case ast.With() if _called(node.items[0].context_expr) == "init":
                with self.under(f"if not any([{', '.join(self.reduction_axes)}])"):
                    self.body(node.body)
            case ast.With():
                outer, self.reduction_axes = (self.reduction_axes, self.in_copy), []
                self.body(node.body)
                self.reduction_axes, self.in_copy = outer
            case ast.Expr() if _called(node.value) == "sblock_attr":
                if ast.literal_eval(node.value.args[0]).get("auto_copy"):
                    self.in_copy = True
                    self.line("here.scattered = set()")
            case ast.Expr() if _called(node.value) in ("func_attr", "tvm_storage_sync"):
                pass  # neither changes the serial reading
            case ast.Assign(targets=[ast.Subscript() as target]):
                self.store(target, node.value)
            case ast.AugAssign():
                self.store(node.target, ast.BinOp(node.target, node.op, node.value))
            case ast.AnnAssign():
                self.bind(node.target.id, node.value)
            case ast.Assign():
                self.declare(_names(node.targets[0]), node.value)
            case ast.Break() | ast.Continue():
                self.line(ast.unparse(node))
            case _:
                raise NotImplementedError(ast.unparse(node))

    def bind(self, name, node):
        value = self.value(node)
        self.line(f"{name} = {value.code}")
        self.variables[name] = Value(name, value.dtype or "int32", value.traits)

    def declare(self, names, call):
        match _called(call):
            case "sblock_alloc_buffer":
                (name,), (shape, dtype) = names, map(ast.literal_eval, call.args)
                self.buffers[name] = dtype
                self.line(f"{name} = Tile({name!r}, {shape}, here)")
            case "axis.spatial":
                self.bind(names[0], call.args[1])
            case "axis.remap":
                kinds, values = call.args
                for name, kind, value in zip(names, kinds.value, values.elts, strict=True):
                    self.bind(name, value)
                    self.reduction_axes += [name] * (kind == "R")
            case _:
                raise NotImplementedError(ast.unparse(call))

    def store(self, target, node):
        name, value = target.value.id, self.value(node)
        if (value.dtype or "int32") != self.buffers[name]:
            raise TypeError(f"{ast.unparse(node)} is no {self.buffers[name]}")
        cell, traits = self.cell(target)
        if self.in_copy and traits & STEERED:
            cell = f"{name}.scattered({cell})"
        if op := _update_of(target, node):
            self.line(f"with {name}.updating({op!r}): {name}.write({cell}, {value.code})")
        else:
            self.line(f"{name}.write({cell}, {value.code})")

    def loop(self, node):
        names, call = _names(node.target), node.iter
        options = {keyword.arg: keyword.value for keyword in call.keywords}
        bounds = [self.value(x) for x in (*call.args, options.get("step")) if x]
        thread = options["thread"].value if "thread" in options else ""
        traits = frozenset().union(*(bound.traits for bound in bounds))
        dtype = next((bound.dtype for bound in bounds if bound.dtype), "int32")
        self.variables |= {name: Value(name, dtype, traits) for name in names}
        if _called(call) == "grid":
            heading = (
                f"{', '.join(names)}, in product({', '.join(f'range({b.code})' for b in bounds)})"
            )
        else:
            heading = f"{names[0]} in range({', '.join(bound.code for bound in bounds)})"
        if thread.startswith("threadIdx") and not self.units:
            self.line("here.owners = {}")
        field, bound = ("group", self.groups) if "blockIdx" in thread else ("unit", self.units)
        with self.under(f"for {heading}"):
            if thread:
                bound.append(names[0])
                self.line(f"here.{field} = {', '.join(bound)}")
            self.body(node.body)
            if thread:
                bound.pop()

"""Collects per-thread statements, and remembers which value each register holds."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping

from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, var, var_like
from memhammer.ir.stmt import Body, Effect, Let, Stmt, Store, buffers_written, statements


class Emitter:
    """Within straight-line code, registers are plain values. They reach their buffers only where
    control flow needs them there."""

    def __init__(self) -> None:
        self.body: list[Stmt] = []
        self._known: dict[Expr, Expr | None] = {}  # by the load that gives it; None: never set
        self._unsaved: dict[Expr, Expr] = {}
        # 16-bit registers that cross branches in pairs, or LLVM would give each a whole one.
        self.paired: set[Buffer] = set()

    def emit(self, stmt: Stmt) -> None:
        self.body.append(stmt)

    def effect(self, name: str, *args: Expr | int) -> None:
        self.emit(Effect(ops.call(name, "void", *args)))

    def bind(self, value: Expr, name: str = "v") -> Expr:
        """A name for the value as it is now."""
        if value.op in ("const", "var") or (value.op == "extract" and value.args[0].op == "var"):
            return value
        named = (
            var_like(name, value) if value.dtype in ("int32", "int64") else var(name, value.dtype)
        )
        self.emit(Let(named, value))
        return named

    def read(self, load: Expr, name: str = "v") -> Expr:
        """The value of a register, or of memory that never changes."""
        if load not in self._known and load.op == "load" and load.value in self.paired:
            first = load.args[0].value & ~1
            pair = self.bind(ops.load(load.value, [const(first)], 2), name)
            for half in range(2):
                register = ops.load(load.value, [const(first + half)])
                self._known.setdefault(register, ops.extract(pair, half))
        elif load not in self._known:
            self._known[load] = self.bind(load, name)
        return self._known[load] or const(0, load.dtype)

    def remember(self, values: Mapping[Expr, Expr]) -> None:
        """`read` gives these values for these keys, wherever this code has run."""
        self._known.update(values)

    def peek(self, register: Expr) -> Expr | None:
        return self._known.get(register)

    def write(self, register: Expr, value: Expr) -> None:
        if self._known.get(register) is not value:
            self._known[register] = self._unsaved[register] = self.bind(value, register.value.name)

    def undefined(self, buffer: Buffer) -> None:
        """A new tile may hold anything. Zeros let a guarded load fill it directly."""
        for index in range(buffer.count):
            self._known[ops.load(buffer, [const(index)])] = None

    def save(self, buffers: Container[Buffer] | None = None) -> None:
        for register in [r for r in self._unsaved if buffers is None or r.value in buffers]:
            if register.value not in self.paired:
                self.emit(Store(register.value, register.args, self._unsaved.pop(register)))
            elif register in self._unsaved:
                first = register.args[0].value & ~1
                pair = [ops.load(register.value, [const(first + half)]) for half in range(2)]
                self.emit(Store(register.value, pair[0].args, ops.pack([*map(self.read, pair)])))
                self._unsaved = {k: v for k, v in self._unsaved.items() if k not in pair}

    def forget(self, buffers: Container[Buffer]) -> None:
        self._known = {
            k: v for k, v in self._known.items() if not any(b in buffers for b in k.buffers)
        }
        self._unsaved = {k: v for k, v in self._unsaved.items() if k.value not in buffers}

    def branches(
        self, *builders: Callable[[], None], changing: Container[Buffer] = ()
    ) -> list[Body]:
        """Bodies that start from the present state. The caller has saved the registers that they
        use. A loop names the buffers that are `changing` from one iteration to the next."""
        self.forget(changing)
        outer = self.body, self._known, self._unsaved
        bodies = []
        for build in builders:
            self.body, self._known, self._unsaved = [], dict(outer[1]), {}
            build()
            self.save()
            bodies.append(tuple(self.body))
        self.body, self._known, self._unsaved = outer
        inner = [stmt for body in bodies for stmt in statements(body)]
        addressed = {b for s in inner if isinstance(s, Effect) for b in s.value.buffers}
        self.forget(buffers_written(*inner) | {b for b in addressed if b.in_registers})
        return bodies

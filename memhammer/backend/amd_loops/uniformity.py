"""Find the values that all lanes of a wave share, and that can so steer branches and addresses."""

from __future__ import annotations

from memhammer.ir import intrinsics
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.stmt import Body, Control, Effect, For, Jump, Let, Store

_SHARED_BY_LANES = (intrinsics.UNIFORM, intrinsics.ANY)


class Uniformity:
    """A register tile varies as a whole, if any store to it anywhere does."""

    def __init__(self, body: Body) -> None:
        self.varying: set[Expr | Buffer] = set()
        self.lanes_leave = False  # some lanes jump where others don't
        self.partial: set[Control] = set()  # what only some of a wave's lanes may run
        self._known: dict[Expr, bool] = {}
        while True:
            before = len(self.varying), self.lanes_leave
            self._known.clear()
            self._visit(body, some_lanes=False)
            if before == (len(self.varying), self.lanes_leave):
                break

    def varies(self, expr: Expr) -> bool:
        if expr not in self._known:
            self._known[expr] = self._varies(expr)
        return self._known[expr]

    def _varies(self, expr: Expr) -> bool:
        if expr.op == "var":
            return expr in self.varying
        if expr.op == "call" and expr.value not in intrinsics.MATH:
            return expr.value not in _SHARED_BY_LANES
        if expr.op == "load" and (expr.value.scope == "shared" or expr.value in self.varying):
            return True
        return any(map(self.varies, expr.args))

    def _visit(self, body: Body, some_lanes: bool) -> None:
        for stmt in body:
            inner = some_lanes or self.lanes_leave
            match stmt:
                case Let(name, value) if self.varies(value):
                    self.varying.add(name)
                case Store(buffer) if buffer.in_registers:
                    if inner or any(map(self.varies, stmt.exprs())):
                        self.varying.add(buffer)
                case Store(buffer):  # a lane may read what it wrote itself
                    self.varying.add(buffer)
                case Effect(call):
                    self.varying |= {buffer for buffer in call.buffers if buffer.in_registers}
                case Jump():
                    self.lanes_leave |= inner
                case For(index, _, thread) if thread:
                    self.varying |= {index} if thread.startswith("threadIdx") else set()
                case Control() if inner or any(map(self.varies, stmt.exprs())):
                    inner = True
                    self.partial.add(stmt)
                    self.varying |= {stmt.var} if isinstance(stmt, For) else set()
            for part in stmt.bodies():
                self._visit(part, inner)

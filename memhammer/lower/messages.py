"""How one wave of a resident workgroup tells the others of their next task."""

from __future__ import annotations

import itertools

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Expr, const, var_like
from memhammer.ir.stmt import Effect, If, Let, Store
from memhammer.lower.context import Context
from memhammer.lower.evaluate import scalar
from memhammer.plan.steps import Draw, Message, Post

_SLOTS = 2
_FULL, _FREE = 0, _SLOTS  # where each kind of mbarrier starts


def _step(context: Context, message: Message, name: str, which: int, *args: Expr) -> Effect:
    mbarrier = ops.address(context.flat[message.mbarriers], message.round % _SLOTS + which)
    return Effect(ops.call(name, "void", mbarrier, *args))


def _lap(message: Message) -> Expr:
    return message.round // _SLOTS % 2


def _place(message: Message, word: int) -> tuple[Expr]:
    return (message.round % _SLOTS * message.tile.extents[1] + word,)


def draw(context: Context, step: Draw) -> None:
    tasks = scalar(context, step.tasks, step.site)
    context.emitter.emit(
        Let(step.var, ops.call(intrinsics.DRAW_TASK, "int32", step.earlier, tasks))
    )


def post(context: Context, step: Post) -> None:
    emitter, message, words = context.emitter, step.message, [const(step.found)]
    for expr in message.scalars:
        value = scalar(context, expr, step.site) if step.found else const(0, expr.dtype)
        if dtypes.size(value.dtype) == 8:
            words += [ops.extract(ops.reinterpret(value, "int32x2"), half) for half in range(2)]
        else:
            words.append((ops.cast if value.dtype == "bool" else ops.reinterpret)(value, "int32"))
    stores = (
        Store(context.flat[message.tile], _place(message, i), word) for i, word in enumerate(words)
    )
    emitter.emit(_step(context, message, intrinsics.MBARRIER_WAIT, _FREE, 1 - _lap(message)))
    posted = (*stores, _step(context, message, intrinsics.MBARRIER_ARRIVE, _FULL))
    emitter.emit(If(ops.eq(context.threads.lane, 0), body=posted))
    emitter.effect(intrinsics.WAVE_SYNC)


def _read(context: Context, message: Message) -> dict[Expr, Expr]:
    emitter, places = context.emitter, itertools.count()

    def word() -> Expr:
        read = emitter.bind(ops.load(context.flat[message.tile], _place(message, next(places))))
        return emitter.bind(ops.call(intrinsics.UNIFORM, "int32", read))

    def value(dtype: str) -> Expr:
        bits = ops.pack([word(), word()]) if dtypes.size(dtype) == 8 else word()
        return (ops.cast if dtype == "bool" else ops.reinterpret)(bits, dtype)

    return {expr: value(expr.dtype) for expr in (message.found, *message.scalars)}


def _free(context: Context, message: Message) -> None:
    context.emitter.effect(intrinsics.WAVE_SYNC)
    read = _step(context, message, intrinsics.MBARRIER_ARRIVE, _FREE)
    context.emitter.emit(If(ops.eq(context.threads.lane, 0), body=(read,)))


def receive(context: Context, message: Message) -> None:
    context.emitter.emit(_step(context, message, intrinsics.MBARRIER_WAIT, _FULL, _lap(message)))
    for expr, value in _read(context, message).items():
        if expr.op == "var":
            context.emitter.emit(Let(expr, value))
        else:
            context.registers[expr.value].set((0,) * len(expr.args), value)
    if not context.only_consumers:
        _free(context, message)


def reread(context: Context, message: Message) -> None:
    for expr, value in _read(context, message).items():
        if expr.op == "var":
            context.positions[expr] = var_like(expr.value, expr)
            context.emitter.emit(Let(context.positions[expr], value))
    _free(context, message)

"""Run per-thread statements for many threads in step, each under a mask of who is active."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from memhammer.arch import Arch
from memhammer.errors import SimulationError
from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.lowered import Frame
from memhammer.ir.stmt import Alloc, Body, Effect, For, If, Jump, Let, Store, While
from memhammer.ir.updates import ATOMIC_OPS, updated
from memhammer.sim import background, values, waves
from memhammer.sim.background import WARPGROUP_THREADS, Queue
from memhammer.sim.memory import Access, GlobalBuffer, SharedMemory
from memhammer.sim.probes import ProbeLog
from memhammer.sim.values import Array, Mask, numpy_type


class Machine:
    def __init__(
        self,
        frame: Frame,
        arch: Arch,
        shared: SharedMemory,
        memory: Mapping[Buffer, GlobalBuffer],
        scalars: Mapping[Expr, Array],
        log: ProbeLog,
    ) -> None:
        self.frame, self.arch, self.shared, self.memory = frame, arch, shared, memory
        self.threads = threads = shared.threads
        self.names, self.log = dict(scalars), log
        for thread, index in frame.indices.items():
            self.names[index] = threads.indices[thread].astype(numpy_type(index.dtype))
        self.registers: dict[Buffer, list[Array]] = {}
        self.epochs = np.zeros(threads.groups, np.int64)
        self.copies, self.products = Queue(threads), Queue(threads)
        self.jumped = dict.fromkeys(("break", "continue", "exit"), ~threads.present & False)

    def run(self) -> int:
        """Returns the cycles lost to bank conflicts."""
        with np.errstate(all="ignore"):
            self._block(self.frame.body, self.threads.present)
        return self.shared.conflicts

    def _block(self, body: Body, mask: Mask) -> Mask:
        """Returns the threads that reach the end."""
        for stmt in body if mask.any() else ():
            match stmt:
                case Let(name, value):
                    self.names[name] = self._value(value, mask)
                case Store(buffer, (index,), value):
                    self._store(buffer, index, self._value(value, mask), mask)
                case Alloc(buffer) if buffer.in_registers:
                    junk = np.full(dtypes.size(buffer.dtype), 0xFF, np.uint8).view(
                        numpy_type(buffer.dtype)
                    )
                    self.registers[buffer] = [junk] * buffer.count
                case Effect(call):
                    self._effect(call.value, call.args, mask)
                case Jump(kind):
                    self.jumped[kind] = self.jumped[kind] | mask
                    return mask & False
                case If(condition, otherwise):
                    taken = self._value(condition, mask)
                    mask = self._block(stmt.body, mask & taken) | self._block(
                        otherwise, mask & ~taken
                    )
                case For() | While():
                    mask = self._loop(stmt, mask)
            if isinstance(stmt, If | For | While) and not mask.any():
                break
        return mask

    def _loop(self, loop: For | While, entered: Mask) -> Mask:
        outer = self.jumped["break"], self.jumped["continue"]
        extent = self._value(loop.extent, entered) if isinstance(loop, For) else np.zeros(1)
        mask, step = entered, 0
        while True:
            if isinstance(loop, For):
                self.names[loop.var] = np.array([step], numpy_type(loop.var.dtype))
            mask = mask & (
                self._value(loop.condition, mask) if isinstance(loop, While) else step < extent
            )
            if not mask.any():
                self.jumped["break"], self.jumped["continue"] = outer
                return entered & ~self.jumped["exit"]
            self.jumped["continue"] = mask & False
            mask = self._block(loop.body, mask) | self.jumped["continue"]
            step += 1

    def _value(self, expr: Expr, mask: Mask) -> Array:
        if expr in self.names:
            return self.names[expr]
        if expr.op == "load":
            return self._load(expr.value, expr.args[0], dtypes.split(expr.dtype)[1], mask)
        if expr.op == "select":
            condition = self._value(expr.args[0], mask)
            sides = (mask & condition, mask & ~condition) if expr.buffers else (mask, mask)
            return values.where(condition, *map(self._value, expr.args[1:], sides))
        if expr.op in ("and", "or"):
            undecided = np.ones(1, bool)
            for arg in expr.args:
                part = self._value(arg, mask & undecided if arg.buffers else mask)
                undecided = undecided & (part if expr.op == "and" else ~part)
            return undecided if expr.op == "and" else ~undecided
        if expr.op == "call":
            return self._call(expr.value, expr.args, mask)
        result = values.apply(expr, [self._value(arg, mask) for arg in expr.args])
        if expr.is_const:
            self.names[expr] = result
        return result

    def _register_range(self, buffer: Buffer, index: Expr, width: int, mask: Mask) -> range:
        if not 0 <= index.value <= buffer.count - width:
            what = f"out-of-bounds register: buffer '{buffer.name}', index {index}"
            raise self.threads.fault(int(mask.argmax()), what)
        for job in self.products.jobs:
            if (buffer, index.value) in job.registers and (mask & job.mask).any():
                what = "use of a running product's result before its wait: "
                what += f"buffer '{buffer.name}', index {index}"
                raise self.threads.fault(int((mask & job.mask).argmax()), what)
        return range(index.value, index.value + width)

    def _chosen_registers(self, buffer: Buffer, index: Expr, mask: Mask) -> list[tuple[int, Mask]]:
        """For a thread's own array with a run-time index: each element, and who asks for it."""
        access = self._access(buffer, index, 1, mask)
        access.check(buffer.count, 0, "access")
        wanted = self._value(index, mask)
        return [(i, mask & (wanted == i)) for i in np.unique(access.index)]

    def _access(self, buffer: Buffer, index: Expr, width: int, mask: Mask) -> Access:
        return Access.of(self.threads, buffer, self._value(index, mask), width, mask)

    def _load(self, buffer: Buffer, index: Expr, width: int, mask: Mask) -> Array:
        if buffer.in_registers and not index.is_const:
            result = self.registers[buffer][0]
            for i, chosen in self._chosen_registers(buffer, index, mask):
                result = np.where(chosen, self.registers[buffer][i], result)
            return result
        if buffer.in_registers:
            parts = [
                self.registers[buffer][i] for i in self._register_range(buffer, index, width, mask)
            ]
            return parts[0] if width == 1 else np.stack(np.broadcast_arrays(*parts), -1)
        access = self._access(buffer, index, width, mask)
        result = np.zeros((len(mask), width), numpy_type(buffer.dtype))
        if len(access.rows) and buffer.scope == "shared":
            result[access.rows] = self.shared.read(access)
            self.shared.count_conflicts(access, write=False)
        elif len(access.rows):
            result[access.rows] = self.memory[buffer].read(access, self.epochs)
        return result if width > 1 else result[:, 0]

    def _store(self, buffer: Buffer, index: Expr, value: Array, mask: Mask) -> None:
        parts = value.reshape(len(value), -1)
        if buffer.in_registers and not index.is_const:
            for i, chosen in self._chosen_registers(buffer, index, mask):
                self._set(buffer, i, value, chosen)
            return
        if buffer.in_registers:
            for i, part in zip(
                self._register_range(buffer, index, parts.shape[1], mask), parts.T, strict=True
            ):
                self._set(buffer, i, part, mask)
            return
        access = self._access(buffer, index, parts.shape[1], mask)
        if buffer.scope == "shared":
            self.shared.write(access, self.threads.spread(parts)[access.rows])
            self.shared.count_conflicts(access, write=True)
        else:
            self.memory[buffer].write(access, self.threads.spread(parts)[access.rows], self.epochs)

    def _set(self, buffer: Buffer, index: int, value: Array, mask: Mask) -> None:
        registers = self.registers[buffer]
        registers[index] = value if mask.all() else np.where(mask, value, registers[index])

    def _call(self, name: str, args: Sequence[Expr], mask: Mask) -> Array:
        threads = self.threads
        if name in values.FUNCTIONS:
            return values.call(name, [self._value(arg, mask) for arg in args], self.arch)
        if name == intrinsics.SHUFFLE_ACTIVE:
            word, lane = (self._value(arg, mask) for arg in args)
            return waves.shuffle(threads, np.where(mask, word, np.int32(-1)), lane)
        threads.check_together(mask, threads.wave_size, f"'{name}' needs all lanes of a wave")
        for load in self.arch.collective_loads:
            if load.name == name:
                runs = self._load(args[0].value, args[0].args[0], 1 << len(load.element), mask)
                return waves.deal(threads, load, runs)
        given = [self._value(arg, mask) for arg in args]
        for instruction in self.arch.matrix:
            if instruction.name == name:
                flushes = self.arch.products_flush and instruction.accumulator == "float32"
                a, b, c = map(values.flushed, given) if flushes else given
                result = waves.multiply(threads, instruction, a, b, c, mask)
                return values.flushed(result) if flushes else result
        match name:
            case intrinsics.UNIFORM:
                return waves.shuffle(threads, given[0], np.zeros(1, int))
            case intrinsics.SHUFFLE:
                return waves.shuffle(threads, *given)
            case intrinsics.SHUFFLE_XOR:
                return waves.shuffle(threads, given[0], threads.lane ^ given[1])
            case intrinsics.QUAD_BROADCAST:
                return waves.shuffle(threads, given[0], threads.lane & ~3 | given[1])
            case intrinsics.ANY:
                return np.repeat(threads.by_wave(given[0] & mask).any(1), threads.wave_size)
        raise SimulationError(f"{self.arch.name} has no '{name}'")

    def _effect(self, name: str, args: Sequence[Expr], mask: Mask) -> None:
        match name:
            case intrinsics.BARRIER | intrinsics.GLOBAL_BARRIER:
                groups = self.threads.check_together(
                    mask, self.threads.per_group, "a barrier that not all waves reach"
                )
                self.shared.barrier(groups)
                self.epochs += groups & (name == intrinsics.GLOBAL_BARRIER)
                for job in self.products.jobs:  # a running product goes on reading
                    for access, kept in (background.only(read, job.mask) for read in job.reads):
                        if kept.any():
                            self.shared.read(access, by_all=True)
            case intrinsics.COUNTED_BARRIER | intrinsics.TURN_PASS:
                self.copies.wait_for_older(mask, args[0].value)
                self._effect(intrinsics.BARRIER, (), mask)
            case intrinsics.ACTIVE_SYNC:
                pass  # lanes run in step here
            case intrinsics.PRIORITY | intrinsics.SCHEDULE_FENCE | intrinsics.AWAIT_STREAM:
                pass  # waves run in step here, and kernels one after another
            case intrinsics.PRINT | intrinsics.ASSERTION_FAILED:
                index, value = (self._value(arg, mask) for arg in args[2:])
                self.log.add(self.threads, mask, args[0].value, args[1].value, index, value)
            case intrinsics.ATOMIC:
                self._atomic(mask, *args)
            case intrinsics.COPY_ASYNC:
                self._copy(mask, *args)
            case intrinsics.COPY_IN_ORDER:
                self._copy(mask, *self._as_plain_copy(args, mask))
            case intrinsics.COPY_COMMIT | intrinsics.WGMMA_COMMIT:
                (self.copies if name == intrinsics.COPY_COMMIT else self.products).commit(mask)
            case intrinsics.COPY_WAIT | intrinsics.WGMMA_WAIT:
                (self.copies if name == intrinsics.COPY_WAIT else self.products).wait(
                    mask, args[0].value
                )
            case intrinsics.WGMMA:
                self._wgmma(args, mask)
            case intrinsics.WAVE_SYNC | intrinsics.WGMMA_FENCE | intrinsics.ASYNC_PROXY_FENCE:
                self.threads.check_together(
                    mask, self.threads.wave_size, f"'{name}' needs all lanes of a wave"
                )
            case _:
                raise SimulationError(f"{self.arch.name} has no '{name}'")

    def _atomic(self, mask: Mask, address: Expr, contribution: Expr, position: Expr) -> None:
        buffer, (element, width) = address.value, dtypes.split(contribution.dtype)
        access = self._access(buffer, address.args[0], width, mask)
        given = self._value(contribution, mask)
        old, new = var("old", buffer.dtype), var("contribution", element)
        formula = updated(ATOMIC_OPS[position.value], old, new)

        def combine(before: Array, added: Array) -> Array:
            self.names[old], self.names[new] = before, added
            return self._value(formula, mask)

        parts = self.threads.spread(given.reshape(len(given), -1))[access.rows]
        if buffer.scope == "shared":
            self.shared.update(access, parts, combine)
        else:
            self.memory[buffer].update(access, parts, combine, self.epochs)

    def _as_plain_copy(self, args: Sequence[Expr], mask: Mask) -> tuple[Expr, ...]:
        """The hardware takes both addresses from the wave's first lane."""
        (target, base, step, present), threads = args, self.threads
        threads.check_together(mask, threads.wave_size, "a copy to LDS needs all lanes of a wave")
        for address, stride in ((target, 16 // dtypes.size(target.value.dtype)), (base, 0)):
            index = self._value(address.args[0], mask)
            access = Access.of(threads, address.value, index, 1, mask)
            starts = threads.by_wave(index - threads.lane * stride)
            access.refuse(
                (starts != starts[:, :1]).ravel()[mask], "a copy to LDS out of lane order"
            )
        source = ops.cast(base.args[0], "int64") + ops.cast(step, "int64")
        return target, ops.address(base.value, source), const(16), present

    def _copy(self, mask: Mask, target: Expr, source: Expr, size: Expr, present: Expr) -> None:
        width = size.value // dtypes.size(target.value.dtype)
        data = self._load(source.value, source.args[0], width, mask & self._value(present, mask))
        access = self._access(target.value, target.args[0], width, mask)
        self.shared.write(access, None)
        self.shared.count_conflicts(access, write=True)

        def arrive(done: Mask) -> None:
            part, _ = background.only(access, done)
            self._finish_copy(part, data[part.rows])

        self.copies.add(mask, arrive)

    def _finish_copy(self, access: Access, data: Array) -> None:
        self.shared.write(access, data)

    def _wgmma(self, args: Sequence[Expr], mask: Mask) -> None:
        threads = self.threads
        threads.check_together(mask, WARPGROUP_THREADS, "a wgmma needs four whole waves")
        given = dict(zip(intrinsics.WGMMA_ARGUMENTS, args, strict=False))
        registers = [(address.value, address.args[0].value) for address in args[len(given) :]]
        instruction = next(x for x in self.arch.matrix if x.dtype == given["b"].value.dtype)
        reads = []

        def operand(name: str, count: int) -> Array:
            parts = ("width", "rows", "panels", "transposed")
            steps = {part: getattr(given.get(f"{name}_{part}"), "value", 0) for part in parts}
            start = self._value(given[name].args[0], mask)
            matrices, access = background.read_operand(
                self.shared, given[name].value, start, count, steps, mask
            )
            reads.append(access)
            return matrices

        if given["a"].op == "address":
            a = operand("a", 64)
        else:
            a = waves.gather(
                threads, self._value(given["a"], mask), instruction.a, "mk", mask
            ).reshape(-1, 64, instruction.size("k"))
        product = waves.matrix_product(a, operand("b", 2 * len(registers)).swapaxes(1, 2)).reshape(
            -1, 16, 2 * len(registers)
        )
        rows, columns = waves.coordinates(instruction.d, "mn")
        for position, (buffer, index) in enumerate(registers):
            block, slot = divmod(position, instruction.d.count)
            part = product[:, rows[:, slot], 8 * block + columns[:, slot]].ravel()
            part = part.astype(instruction.accumulator)
            self._set(
                buffer,
                index,
                part + self.registers[buffer][index] if given["accumulate"].value else part,
                mask,
            )
        self.products.add(mask, registers=frozenset(registers), reads=tuple(reads))

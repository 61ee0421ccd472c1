"""Loops whose iterations depend on each other, always or only for some values."""

from tests.generated import loops
from tests.generated.accesses import lookup
from tests.generated.kernel import ONE_WAVE, WAVES, constant, kernel, plus, times
from tests.generated.writer import Index


def _bent(k, i):
    """A map of `i` that repeats elements, or reaches others, for some values of something else."""
    w, n = k.w, i.extent
    match w.pick("step", "step", "shift", "scale", "wrap", "clamp", "mirror", "table"):
        case "step":
            period = w.pick(100, 1000, 4096, 1 << 20)
            offset = w.parameter(period - w.rng.randint(1, n))
            return Index(f"({i} - ({i} + {offset}) // {period} + 1)", n + 1)
        case "shift":
            return plus(i, k.outer(i))
        case "scale":
            by = k.outer(i)
            return Index(f"({i} * {by})", n * by.extent)
        case "wrap":
            return Index(f"({i} % ({k.outer(i)} + {w.pick(1, n // 2 + 1, n)}))", n)
        case "clamp":
            return Index(f"T.max({i} - {k.outer(i)}, 0)", n)
        case "mirror":
            return Index(f"({n - 1} - {i})", n)
    return Index(lookup(w, w.data.integers(0, n, n), i), n)


def colliding(w):
    dtype = w.pick("int32", "int32", "float32")
    with kernel(w) as k, k.units() as unit, k.maybe_loop(0.4):
        row, terms = k.array(dtype), k.array(dtype)
        with k.copy(0.2), k.loop(k.length(), whole=False) as i, k.when(0.2, i):
            bent = _bent(k, i)
            if w.chance(0.2):
                w.line(f"bent: T.let[T.int32] = {bent}")
                bent = Index("bent", bent.extent)
            target, source = w.pick((bent, bent), (bent, bent), (i, bent), (bent, i))
            k.assign(row(unit, target), f"{row(unit, source)} + {terms(unit, i)}")


def loop_forms(w):
    """Work that shows which iterations ran, and in what order."""
    with kernel(w) as k, k.units() as unit, k.block():
        k.odd_loops = True
        state, visits = k.tile("uint32", w.pick("local", "shared"), 1), k.array("int32")
        last, ordered = state(constant(0)), w.chance(0.5)
        k.assign(last, "T.uint32(1)")
        extent = w.pick(k.length(), k.length(), 1, 70 if k.per_thread else 600)
        style = w.pick(*loops.WHOLE[1:], *loops.PARTIAL)
        with k.maybe_loop(0.3), k.loop(extent, style=style) as i:
            k.assign(visits(unit, i), f"{visits(unit, i)} + {i} + 1")
            if ordered:
                k.assign(last, f'{last} * T.uint32(31) + T.Cast("uint32", {i})')
        k.show(state, unit)


def sliding_window(w):
    """A tile outlives the loop that uses it, and each step loads only some of what it reads."""
    dtype, scope = w.pick("int32", "float16", "float32"), w.pick("shared", "shared", "local")
    with kernel(w, WAVES[:2] + ONE_WAVE * 2 + ({"x": 8},)) as k, k.units() as unit, k.block():
        steps, width = w.pick(2, 3, 4), w.pick(4, 8, 16, 32)
        stride = w.pick(0, 1, width // 2, width // 2, width)
        span = stride * (steps - 1) + width + w.pick(0, 0, 16)
        # A schedule leaves a tile as large as the whole buffer, and each workgroup uses a part.
        origin = times(k.groups[-1], w.pick(0, 0, span))
        tile = k.tile(dtype, scope, origin.extent - 1 + span)
        source, seen = k.array(dtype, 60), k.array(dtype)
        if is_set := w.chance(0.3):
            k.fill(tile)
        with k.loop(steps) as step:
            with k.copy(0.8), k.loop(width) as i:
                kept = width - stride
                new = w.pick(
                    f"{i} >= T.min({step}, 1) * {kept}",
                    f"{step} == 0 or {i} >= {kept}",
                    f"{step} * {width} + {i} < {width} or {i} >= {kept} or {k.guard(i)}",
                    f"{width - 1} - {i} < T.max({width} - {step} * {width}, {stride})",
                )
                with w.under(f"if {k.guard(i, step) if is_set else new}"):
                    at = plus(origin, times(step, stride), i)
                    k.assign(tile(at), source(unit, step, i))
            with k.copy(0.3), k.loop(width) as i:
                k.assign(seen(unit, step, i), tile(plus(origin, times(step, stride), i)))


def pipeline(w):
    """A pipelined loop with any extent, perhaps a partial copy, and state that it carries."""
    dtype = w.pick("int32", "float32")
    with kernel(w, WAVES + ONE_WAVE * 2) as k, k.units() as unit, k.block():
        length, partial = k.length(), w.chance(0.3)
        tile = k.tile(dtype, w.pick("shared", "shared", "local"), length)
        total, seen = k.tile(dtype, "local", length), k.array(dtype)
        for state in (total, tile)[: 1 + partial]:
            k.fill(state)
        with k.maybe_loop(0.2), k.loop(w.pick(1, 2, 3, 6), style=loops.pipelined) as step:
            with k.copy(1), k.loop(length, style=loops.plain) as i:
                guards = [k.guard(i, step)] if w.chance(partial) else []
                # A copy that plainly never runs leaves nothing to pipeline, which is refused.
                with w.under(*(f"if {guard}".replace("< 0", "< 1") for guard in guards)):
                    k.assign(tile(i), k.array(dtype)(*[unit] * w.chance(0.5), step, i))
            with k.loop(length) as i:
                element = tile(w.pick(i, Index(f"({length - 1} - {i})", length)))
                k.assign(total(i), f"{element} {w.pick('+', '-')} {total(i)}")
                k.assign(seen(unit, step, i), element)
        k.show(w.pick(total, total, tile) if partial else total, unit)

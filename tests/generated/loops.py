"""Ways to write a loop. Each yields an int32 expression with values from 0 to below `extent`."""

import contextlib

WHOLE, PARTIAL = [], []  # those that take every value, and those that may skip some or all


def _style(styles):
    def register(function):
        styles.append(contextlib.contextmanager(function))
        return styles[-1]

    return register


def _over(k, values, index="{}"):
    name = k.w.name("i")
    with k.w.under(f"for {name} in {values}"):
        yield index.format(name)


@_style(WHOLE)
def plain(k, extent):
    yield from _over(k, f"range({extent})")


@_style(WHOLE)
def run_time(k, extent):
    yield from _over(k, f"range({k.w.scalar(extent)})")


@_style(WHOLE)
def descending(k, extent):
    yield from _over(k, f"range({k.w.scalar(extent - 1)}, -1, -1)")


@_style(WHOLE)
def shifted_and_stepped(k, extent):
    w, step = k.w, k.w.pick(1, 2, 3, -2, -5)
    start = w.pick(-7, 3, 1000, 2**31 - 1 - extent * step if step > 0 else 2**31 - 1)
    stop = start + (extent - 1) * step + w.rng.randint(1, abs(step)) * (1 if step > 0 else -1)
    by = w.parameter(step) if step > 0 and w.chance(0.2) else step
    # TVM's parser would multiply a huge literal out, and overflow.
    origin = w.parameter(start) if step == 1 and start > 1000 else start
    yield from _over(
        k, f"range({w.scalar(start)}, {w.scalar(stop)}, {by})", f"(({{}} - {origin}) // {step})"
    )


@_style(WHOLE)
def other_type(k, extent):
    w = k.w
    dtype = w.pick("int16", "uint16", "uint32", "int64", *["int8", "uint8"] * (extent < 128))
    stop = w.parameter(extent, dtype) if w.chance(0.6) else f'T.Cast("{dtype}", {w.scalar(extent)})'
    yield from _over(k, f"T.serial({stop})", 'T.Cast("int32", {})')


@_style(WHOLE)
def changing_bound(k, extent, options=""):
    """The extent is read once, whatever the body then does to it."""
    with k.block():
        left, name = k.tile("int32", "local", 1).name, k.w.name("i")
        k.assign(f"{left}[0]", k.w.scalar(extent))
        with k.w.under(f"for {name} in T.serial({left}[0]{options})"):
            yield name
            k.assign(f"{left}[0]", k.w.pick(f"{left}[0] - 1", f"{left}[0] + 1", 0, name))


@_style(WHOLE)
def counted_while(k, extent):
    with k.block():
        counter = k.tile("int32", "local", 1).name
        k.assign(f"{counter}[0]", 0)
        with k.w.under(f"while {counter}[0] < {k.w.scalar(extent)}"):
            yield f"{counter}[0]"
            k.assign(f"{counter}[0]", f"{counter}[0] + 1")


@_style(PARTIAL)
def shorter(k, extent):
    count = k.w.pick(0, -3, 1, extent // 2, extent // 2, extent - 1)
    yield from _over(k, f"range({k.w.scalar(count) if count > 0 else k.w.parameter(count)})")


@_style(PARTIAL)
def empty(k, extent):
    yield from _over(k, k.w.pick("range(0)", "range(3, 3)", "range(5, 2)", "range(0, 4, -1)"))


@_style(PARTIAL)
def skipping(k, extent):
    step, first = k.w.pick(2, 3, 8), k.w.pick(0, 1, k.outer())
    upward, downward = f"range({first}, {extent}, {step})", f"range({extent - 1}, -1, {-step})"
    yield from _over(k, k.w.pick(upward, upward, downward))


@_style(PARTIAL)
def triangular(k, extent):
    bound = f"T.min({k.outer()} * {k.w.pick(1, 3)}, {extent})"
    yield from _over(k, k.w.pick(f"range({bound})", f"range({bound}, {extent})"))


@_style(PARTIAL)
def left_early(k, extent):
    with plain(k, extent) as index:
        with k.w.under(f"if {index} == {k.outer()}"):
            k.w.line(k.w.pick("break", "continue"))
        yield index


@contextlib.contextmanager
def pipelined(k, extent):
    """Its body must hold an auto_copy block from global memory, and no jump."""
    w = k.w
    options = f', annotations={{"num_stages": {w.pick(2, 2, 3, 4)}}}'
    if w.chance(0.35):
        with changing_bound(k, extent, options) as index:
            yield index
    else:
        stop = w.scalar(extent) if w.chance(0.7) else f"T.min({k.outer()}, {extent})"
        yield from _over(k, f"T.serial({w.pick('', '', '1, ')}{stop}{options})")

"""Programs that keep TVM's meaning, and functions of several launches.

The first kind passes data only from one loop over the threads to a later one, so it means the same
in order as with its threads side by side.
"""

from tests.generated.accesses import any_map, one_to_one
from tests.generated.kernel import THREADS, kernel, plus, times
from tests.generated.writer import Index, fused


def threads_together(w):
    w.line('T.func_attr({"tirx.is_scheduled": True})')
    with kernel(w, (*THREADS, {"x": 128}, {"y": 3, "x": 48})) as k:
        dtype, length = w.pick("int32", "int16", "float32", "int64"), w.pick(1, 2, 3, 4, 8)
        size = k.unit.extent * length
        tiles = [k.tile(dtype, "shared", size) for _ in range(2)]
        if w.chance(0.25):
            in_memory = k.array(dtype)
            tiles[1] = lambda index: in_memory(Index(f"({index} % {size})", size))
        for tile in tiles:
            _step(w, k, length, tile, lambda at: k.array(dtype)(any_map(w, at)))
        with k.maybe_loop(0.7) as turn:
            for _ in range(w.pick(1, 2, 3)):
                target, source = w.rng.sample(tiles, 2)

                def value(at, target=target, source=source):
                    other = source(plus(one_to_one(w, at), times(turn, w.pick(0, 1, length))))
                    return w.pick(other, other, f"T.max({other}, {target(at)})")

                with k.when(0.2):
                    _step(w, k, length, target, value, guarded=0.4)
        _step(w, k, length, k.array(dtype), lambda at: tiles[0](one_to_one(w, at)))
        if w.chance(0.5):
            _reduce_over_threads(w, k, tiles[0], dtype)


def _step(w, k, length, target, value, guarded=0):
    """Each thread sets elements of its own, perhaps by way of its registers."""
    if w.chance(0.3):
        w.line('T.tvm_storage_sync("shared")')
    adjacent = w.chance(0.7)
    with k.units() as thread, k.block():

        def place(i):
            return fused(thread, i) if adjacent else fused(i, thread)

        if own := w.chance(0.4) and k.tile("int32", "local", length):
            with k.loop(length) as i:
                k.assign(own(i), k.array("int32")(place(i)))
        with k.when(guarded, thread), k.loop(length) as i, k.when(guarded, place(i)):
            new = value(place(i))
            if own:
                new = f"T.if_then_else({own(any_map(w, i))} > 0, {new}, {value(place(i))})"
            k.assign(target(place(i)), new)


def _reduce_over_threads(w, k, tile, dtype):
    total, (combine, start) = k.array(dtype), ("{} + {}", 0)
    if dtype == "int16":  # TVM takes only an operation's own identity for a start
        combine, start = "T.max({}, {})", -(1 << 15)
    row = Index("ty", k.axes["y"]) if list(k.axes) == ["y", "x"] else None
    if len(k.axes) == 1 or row:
        with k.units() as thread, w.under('with T.sblock("total")'):
            rows = [Index("row", row.extent)] if row else []
            names, values = ("row, ", "ty, ") if row else ("", "")
            w.line(f'{names}column = T.axis.remap("{"S" * len(rows)}R", [{values}tx])')
            with w.under("with T.init()"):
                k.assign(total(*rows), f"T.{dtype}({start})")
            element = tile(Index(fused(*rows, Index("column", k.axes["x"])).text, thread.extent))
            k.assign(total(*rows), combine.format(total(*rows), element))


def several_launches(w):
    """Workgroups pass data on through temporaries, with the host's loops and branches between."""
    groups, length = w.pick(1, 2, 3, 5), w.pick(4, 7, 32, 70)
    size = groups * length
    given, result = (w.tensor(w.values((size,), "int32"), "data")[0] for _ in range(2))
    first, second = temporaries = w.name("temporary"), w.name("temporary")
    for name in temporaries:
        w.line(f'{name} = T.sblock_alloc_buffer(({size},), "int32")')

    def launch(target, source, extra=0):
        grid = f'for bx in T.thread_binding({groups}, thread="blockIdx.x")'
        outer = w.pick(grid, grid, grid, f"for bx in range({groups})")
        inner = w.pick(f"range({length})", f'T.thread_binding({length}, thread="threadIdx.x")')
        with w.under(outer, f"for i in {inner}"):
            at = fused(Index("bx", groups), Index("i", length))
            w.line(f"{target}[{at}] = {source}[{any_map(w, at)} % {size}] + {extra}")

    launch(first, given)
    with w.under(f"for step in range({w.pick(2, w.parameter(w.pick(0, 1, 3)))})"):
        launch(second, first, "step")
        with w.under(*[f"if step != {w.parameter(1)}"] * w.chance(0.5)):
            launch(first, second, f"{second}[0]")
    launch(result, first)

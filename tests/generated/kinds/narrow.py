"""Numbers of 8 bits and fewer: casts through fp8, fields of a word, and products of bytes."""

from tests.generated.kernel import ONE_WAVE, WAVES, kernel

_FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")


def narrow(w):
    w.pick(_through_fp8, _fields, _product)(w)


def _through_fp8(w):
    source, target = (w.pick("float16", "bfloat16", "float32") for _ in range(2))
    with kernel(w) as k, k.units() as unit, k.block():
        length = k.length()
        tile = k.tile(small := w.pick(*_FP8), w.pick("shared", "local"), length)
        with k.copy(), k.loop(length) as i:
            k.assign(tile(i), f'T.Cast("{small}", {k.array(source, 60)(unit, i)})')
        with k.copy(), k.loop(length) as i:
            k.assign(k.array(target)(unit, i), f'T.Cast("{target}", {tile(i)})')


def _fields(w):
    word, bits = w.pick(("int32", 32), ("int32", 32), ("uint8", 8), ("int8", 8), ("int16", 16))
    width, target = w.pick(2, 3, 4, 4, 4), w.pick("float16", "bfloat16")
    count = min(bits // width, 8)
    with kernel(w) as k, k.units() as unit, k.copy(), k.loop(k.length()) as i, k.loop(count) as j:
        packed, by = (
            k.array(word, 127 if bits == 8 else 30000)(unit, i),
            f'T.Cast("{word}", {j} * {width})',
        )
        field = f'T.Cast("int32", {packed} >> {by} & T.{word}({2**width - 1}))'
        half = 1 << width - 1
        level = w.pick(field, f"{field} - {half}", f"({field} ^ {half}) - {half}", f"{field} + 3")
        value = f'T.Cast("{target}", {level}){w.pick("", f" * T.{target}(3)")}'
        k.assign(k.array(target)(unit, i, j), value)


def _product(w):
    types = w.pick(("int8", "int8"), ("uint8", "int8"), *[(w.pick(*_FP8), w.pick(*_FP8))] * 2)
    total = "int32" if "int" in types[0] else "float32"
    rows, columns, depth = 16, w.pick(16, 32), w.pick(16, 32, 32)
    with kernel(w, WAVES[:1] + ONE_WAVE) as k, k.units() as unit, k.block():
        scopes = (w.pick("shared", f"wmma.matrix_{side}") for side in "ab")
        a, b = map(k.tile, types, scopes, (rows, columns), (depth, depth))
        sums = k.tile(total, "wmma.accumulator", rows, columns)
        for tile in (a, b, sums):
            with k.copy(), k.loop(tile.shape[0]) as i, k.loop(tile.shape[1]) as j:
                given = k.array("int8" if tile.dtype == "int8" else "uint8", 7)(i, j)
                k.assign(tile(i, j), f'T.Cast("{tile.dtype}", {given})')
        with k.loop(rows) as i, k.loop(columns) as j, k.loop(depth) as d:
            term = f'T.Cast("{total}", {a(i, d)}) * T.Cast("{total}", {b(j, d)})'
            k.assign(sums(i, j), f"{sums(i, j)} + {term}")
        with k.copy(), k.loop(rows) as i, k.loop(columns) as j:
            k.assign(k.array(total)(unit, i, j), sums(i, j))

"""A product with int4 weights and group scales, for one row and for many.

memhammer ships no such kernel. The weights are unpacked by ordinary shifts and masks inside the
product, and the compiler does that in registers, two at a time. On a GPU this also times it.
"""

import torch
from tvm.script import tirx as T

import memhammer as mh

GROUP, WORDS = 128, 16  # weights that share a scale, and the int32 words that hold them


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Words [N, K / 8], scales [K / 128, N], and the weights that these stand for."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).half()
    levels = (groups / scales).round().int()
    # Weight k of a group is nibble k // 16 of word k % 16. The lanes of a matrix instruction
    # differ in k % 16, so each then reads words of its own, and all shift them alike.
    shifts = 4 * torch.arange(8, device=weight.device)[:, None]
    words = ((levels + 8).unflatten(-1, (8, WORDS)) << shifts).sum(-2).int()
    return words.flatten(1), scales[..., 0].T.contiguous(), (levels * scales).flatten(1)


def tiles_for(arch: str, n: int, k: int, is_few: bool) -> list[dict[str, int]]:
    """The first that fit the chip are used. With few rows, waves also share out the groups."""
    if is_few:
        return [
            {"waves": 1, "features": 32, "rows": 8, "groups": 8, "stages": 3},
            {"waves": 1, "features": 32, "rows": 16, "groups": 4, "stages": 2},
        ]
    return [
        {"waves": 8, "features": 16, "rows": 128, "groups": 1, "stages": 4},
        {"waves": 4, "features": 32, "rows": 64, "groups": 1, "stages": 2},
    ]


@mh.define("tutorial.int4", tiles=tiles_for)
def program(arch: str, N: int, K: int, is_few: bool, tiles):
    WAVES, FEATURES, ROWS, GROUPS = tiles.waves, tiles.features, tiles.rows, tiles.groups
    WIDTH = WAVES * FEATURES
    assert N % WIDTH == 0 and K % (GROUPS * GROUP) == 0

    def total(parts, i, n):
        return sum((parts[g, i, n] for g in range(1, GROUPS)), parts[0, i, n])

    @T.prim_func(s_tir=True)
    def int4_product(
        x: T.handle,
        Words: T.Buffer((N, K // 8), "int32"),
        Scales: T.Buffer((K // GROUP, N), "float16"),
        out: T.handle,
    ):
        m = T.int32()
        X = T.match_buffer(x, (m, K), "float16")
        Out = T.match_buffer(out, (m, N), "float16")
        for bn in T.thread_binding(N // WIDTH, thread="blockIdx.y"):
            for bm in T.thread_binding(T.ceildiv(m, ROWS), thread="blockIdx.x"):
                with T.sblock("tile"):
                    parts = T.sblock_alloc_buffer((GROUPS, ROWS, WIDTH), "float32", scope="shared")
                    for g in T.thread_binding(GROUPS, thread="threadIdx.z"):
                        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                            with T.sblock("wave"):
                                xs = T.sblock_alloc_buffer(
                                    (ROWS, GROUPS * GROUP), "float16", scope="shared"
                                )
                                words = T.sblock_alloc_buffer(
                                    (WIDTH, GROUPS * WORDS), "int32", scope="shared"
                                )
                                scales = T.sblock_alloc_buffer(
                                    (GROUPS, WIDTH), "float16", scope="shared"
                                )
                                weights = T.sblock_alloc_buffer(
                                    (FEATURES, GROUP), "float16", scope="wmma.matrix_a"
                                )
                                sums = T.sblock_alloc_buffer(
                                    (FEATURES, ROWS), "float32", scope="wmma.accumulator"
                                )
                                for n, i in T.grid(FEATURES, ROWS):
                                    sums[n, i] = T.float32(0)
                                for step in T.serial(
                                    K // (GROUPS * GROUP), annotations={"num_stages": tiles.stages}
                                ):
                                    with T.sblock("load"):
                                        T.sblock_attr({"auto_copy": 1})
                                        for i, k in T.grid(ROWS, GROUPS * GROUP):
                                            xs[i, k] = T.if_then_else(
                                                bm * ROWS + i < m,
                                                X[bm * ROWS + i, step * GROUPS * GROUP + k],
                                                T.float16(0),
                                            )
                                        for n, j in T.grid(WIDTH, GROUPS * WORDS):
                                            words[n, j] = Words[
                                                bn * WIDTH + n, step * GROUPS * WORDS + j
                                            ]
                                        for j, n in T.grid(GROUPS, WIDTH):
                                            scales[j, n] = Scales[step * GROUPS + j, bn * WIDTH + n]
                                    for n, k in T.grid(FEATURES, GROUP):
                                        word: T.let = words[
                                            wave * FEATURES + n, g * WORDS + k % WORDS
                                        ]
                                        level: T.let = (word >> 4 * (k // WORDS) & 15) - 8
                                        weights[n, k] = (
                                            T.float16(level) * scales[g, wave * FEATURES + n]
                                        )
                                    for n, i, k in T.grid(FEATURES, ROWS, GROUP):
                                        sums[n, i] += T.float32(weights[n, k]) * T.float32(
                                            xs[i, g * GROUP + k]
                                        )
                                for n, i in T.grid(FEATURES, ROWS):
                                    parts[g, i, wave * FEATURES + n] = sums[n, i]
                    for i, n in T.grid(ROWS, WIDTH):
                        if bm * ROWS + i < m:
                            Out[bm * ROWS + i, bn * WIDTH + n] = T.float16(total(parts, i, n))

    return int4_product


def linear(x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(len(x), len(words))
    program(mh.current_arch(x), len(words), x.shape[1], len(x) <= 16)(x, words, scales, out)
    return out


def microseconds(call, copies: int = 8) -> float:
    """Of `call(i)`, which takes the i-th copy of the weights, so that they come from memory."""
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for i in range(copies):
            call(i)
    for _ in range(11):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / copies)
    return sorted(times)[5]


def check(x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, weight: torch.Tensor) -> None:
    want = x.float() @ weight.float().T
    assert (linear(x, words, scales) - want).norm() < 1e-3 * want.norm()


if __name__ == "__main__":
    with mh.simulate("gfx942") as run:
        for rows in (1, 70):
            check(torch.randn(rows, 1024).half(), *quantize(torch.randn(128, 1024)))
    for rows, launch in zip((1, 70), run.launches, strict=True):
        report = launch.report
        print(f"{rows} rows: {report.registers} registers, {report.matrix_instructions}")
    if torch.cuda.is_available():
        words, scales, weights = zip(
            *(quantize(torch.randn(8192, 8192, device="cuda")) for _ in range(8)), strict=True
        )
        for rows in (1, 16, 256, 4096):
            x = torch.randn(rows, 8192, device="cuda").half()
            check(x, words[0], scales[0], weights[0])
            ours = microseconds(lambda i, x=x: linear(x, words[i], scales[i]))
            dense = microseconds(lambda i, x=x: x @ weights[i].T)
            print(f"{rows:4} x 8192 x 8192: {ours:7.1f} us; in float16 {dense:7.1f}")

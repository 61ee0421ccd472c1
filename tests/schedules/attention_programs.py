"""Naive attention in many spellings, from a short notation for blocks."""

import re

import numpy as np

from tests.support import in_order, parse

SCORES = "S[h, i, j] += T.float32(Q[h, i, d]) * T.float32(K[h, j, d])"
SOFTMAX = """
top[h, i] max= L[h, i, j]
E[h, i, j] = T.exp(L[h, i, j] - top[h, i])
total[h, i] += E[h, i, j]
P[h, i, j] = T.float16(E[h, i, j] / total[h, i])
"""
OUTPUT = "O[h, i, c] += T.float32(P[h, i, j]) * T.float32(V[h, j, c])"
TENSORS = {"Q": "H, m, D", "K": "H, n, D", "V": "H, n, C", "O": "H, m, C: float32"}
EXTENTS = {"b": "B", "h": "H", "i": "m", "j": "n", "d": "D", "c": "C", "x": "H * C"}


def logits(value):
    return f"{SCORES}\nL[h, i, j] = {value}\n{SOFTMAX}\n{OUTPUT}"


def masked(condition):
    return logits(f'T.if_then_else({condition}, S[h, i, j] * 0.25, T.float32("-inf"))')


def _block(number, line, extents):
    target, operator, value = re.match(r"(.*?\]) (\+=|max=|=) (.*)", line).groups()
    value, _, start = value.partition(" from ")
    names = [name for name in extents if re.search(rf"\b{name}\b", line)]
    kept = [name for name in names if re.search(rf"\b{name}\b", target)]
    order = kept + [name for name in names if name not in kept]
    kinds = "S" * len(kept) + "R" * (len(order) - len(kept))
    body = {
        "=": f"{target} = {value}",
        "+=": f"with T.init(): {target} = {start or 0.0}\n{target} = {target} + {value}",
        "max=": f"with T.init(): {target} = {start or NONE}\n{target} = T.max({target}, {value})",
    }[operator]
    loops = ", ".join(f"{name}_" for name in order)
    lines = [f'{", ".join(order)} = T.axis.remap("{kinds}", [{loops}])', *body.splitlines()]
    return (
        f"    for {loops} in T.grid({', '.join(extents[name] for name in order)}):\n"
        f'        with T.sblock("step{number}"):\n' + "".join(f"{' ' * 12}{x}\n" for x in lines)
    )


NONE = 'T.float32("-inf")'


class Naive:
    """Each line of `text` is a block; `x += ... from y` starts at y. m and n are run-time sizes."""

    def __init__(self, text, tensors=(), fixed="", edit=lambda source: source, **sizes):
        self.sizes = {"B": 2, "H": 2, "m": 70, "n": 100, "D": 32, "C": 32} | sizes
        self.tensors = {}
        for name, shape in (TENSORS | dict(tensors)).items():
            shape, _, dtype = shape.partition(": ")
            self.tensors[name] = f"({shape},)", dtype or "float16"
        symbols = [name for name in "mn" if name not in fixed]
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        source = "@T.prim_func(s_tir=True)\n"
        source += f"def main({', '.join(f'{name}_: T.handle' for name in self.tensors)}):\n"
        source += "".join(f"    {name} = T.int32()\n" for name in symbols)
        for name, (shape, dtype) in self.tensors.items():
            source += f'    {name} = T.match_buffer({name}_, {shape}, "{dtype}")\n'
        for name, indices in dict(re.match(r"(\w+)\[(.*?)\]", x).groups() for x in lines).items():
            if name not in self.tensors:
                shape = "".join(EXTENTS.get(index, "1") + ", " for index in indices.split(", "))
                dtype = "float16" if name == "P" or name.endswith("16") else "float32"
                source += f'    {name} = T.sblock_alloc_buffer(({shape}), "{dtype}")\n'
        source += "".join(_block(number, line, EXTENTS) for number, line in enumerate(lines))
        self.func = parse(edit(source), **{k: v for k, v in self.sizes.items() if k not in symbols})

    def arguments(self, **given):
        random = np.random.default_rng(0)
        return [
            np.asarray(given[name], dtype)
            if name in given
            else random.normal(size=eval(shape, dict(self.sizes))).astype(dtype)
            for name, (shape, dtype) in self.tensors.items()
        ]

    def check(self, results, arguments):
        for got, expected in zip(results, in_order(self.func, *arguments), strict=True):
            np.testing.assert_allclose(got, expected, atol=2e-3, rtol=2e-3)

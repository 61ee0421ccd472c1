"""Kernels as a newcomer writes them: a loop over rows for the grid, and then the definition."""

import textwrap
from typing import NamedTuple

import numpy as np

from tests.compiler.tiles import data
from tests.support import parse


class Natural(NamedTuple):
    """One row's work on `N` columns, and each argument's type and shape after `R` rows."""

    body: str
    arguments: str

    def _declared(self):
        for part in self.arguments.split(";"):
            name, dtype, shape = part.split(maxsplit=2)
            yield name, dtype, shape

    def func(self, rows, columns=None):
        """Without `columns`, a row's length is known only at run time."""
        lines = [] if columns else ["N = T.int32()"]
        for name, dtype, shape in self._declared():
            lines.append(f'{name} = T.match_buffer({name}_, ({shape},), "{dtype}")')
        lines.append('for r in T.thread_binding(R, thread="blockIdx.x"):')
        lines.append(textwrap.indent(textwrap.dedent(self.body).strip("\n"), " "))
        params = ", ".join(f"{name}_: T.handle" for name, _, _ in self._declared())
        text = f"@T.prim_func(s_tir=True)\ndef main({params}):\n"
        sizes = {"R": rows} | ({"N": columns} if columns else {})
        return parse(text + textwrap.indent("\n".join(lines), " "), **sizes)

    def values(self, rows, columns):
        arrays = []
        for number, (name, dtype, shape) in enumerate(self._declared()):
            sizes = eval(f"({shape},)", {"R": rows, "N": columns})
            array = np.roll(data(*sizes, dtype=dtype), number)
            arrays.append(np.abs(array) % 2 if name == "Ids" else array)
        return arrays


ROWS = "X float32 R, N; Y float32 R, N"
RESULT = "X float32 R, N; Y float32 R"
PLACE = "X float32 R, N; Y int32 R"
PROGRAMS = {
    "residual norm": Natural(
        """
        squares = T.float32(0)
        for j in range(N):
         Res[r, j] = Res[r, j] + X[r, j]
         squares += T.float32(Res[r, j]) * T.float32(Res[r, j])
        for j in range(N):
         Y[r, j] = T.float16(T.float32(Res[r, j]) * T.rsqrt(squares / N) * T.float32(W[j]))
        """,
        "X float16 R, N; Res float16 R, N; W float16 N; Y float16 R, N",
    ),
    "two sums and a temporary": Natural(
        """
        total = T.float32(0)
        squares = T.float32(0)
        for j in range(N):
         x = X[r, j]
         total = x + total
         squares = T.fma(x, x, squares)
        Y[r] = squares - total
        """,
        RESULT,
    ),
    "softmax": Natural(
        """
        top = X[r, 0]
        total = T.float32(0)
        for j in range(N):
         if X[r, j] > top:
          top = X[r, j]
        for j in range(N):
         Y[r, j] = T.exp(X[r, j] - top)
         total += Y[r, j]
        for j in range(N):
         Y[r, j] = Y[r, j] / total
        """,
        ROWS,
    ),
    "gate": Natural(
        """
        for j in range(N):
         gate = T.float32(X[r, j])
         Y[r, j] = T.float16(gate * T.sigmoid(gate)) * Up[r, j]
        """,
        "X float16 R, N; Up float16 R, N; Y float16 R, N",
    ),
    "masked sum in memory": Natural(
        """
        Y[r] = T.float32(0)
        for j in range(N):
         if Mask[j] <= 0:
          continue
         Y[r] += X[r, j]
        """,
        RESULT + "; Mask int32 N",
    ),
    "four rows at once": Natural(
        """
        totals = T.alloc_buffer((4,), "float32", scope="local")
        for i in range(4):
         totals[i] = T.float32(0)
        for j in range(N):
         for i in range(4):
          totals[i] += X[r, i, j] * V[j]
        for i in range(4):
         Y[r, i] = totals[i]
        """,
        "X float32 R, 4, N; V float32 N; Y float32 R, 4",
    ),
    "first maximum": Natural(
        """
        best = T.float32("-inf")
        place = 0
        for j in range(N):
         if X[r, j] > best:
          best = X[r, j]
          place = j
        Y[r] = place
        """,
        PLACE,
    ),
    "last minimum by selects": Natural(
        """
        best = T.float32("inf")
        place = 0
        for j in range(N):
         place = T.Select(X[r, j] <= best, j, place)
         best = T.min(best, X[r, j])
        Y[r] = place
        """,
        PLACE,
    ),
    "maximum kept in memory": Natural(
        """
        for j in range(N):
         if j == 0 or X[r, j] > Best[r]:
          Best[r] = X[r, j]
          Y[r] = j
        """,
        PLACE + "; Best float32 R",
    ),
    "maximum by its place": Natural(
        """
        place = 0
        j = 0
        while j < N:
         if X[r, j] > X[r, place]:
          place = j
         j += 1
        Y[r] = place
        """,
        PLACE,
    ),
    "first match": Natural(
        """
        place = -1
        for j in range(N):
         if X[r, j] > 7 and place < 0:
          place = j
        Y[r] = place
        """,
        PLACE,
    ),
    "running sum": Natural(
        """
        total = T.float32(0)
        for j in range(N):
         total += X[r, j]
         Y[r, j] = total
        """,
        ROWS,
    ),
    "exclusive running maximum in place": Natural(
        """
        top = T.float32(-9)
        for j in range(N):
         x = X[r, j]
         X[r, j] = top
         top = T.max(top, x)
        """,
        "X float32 R, N",
    ),
    "running sum through memory": Natural(
        """
        Y[r, 0] = X[r, 0]
        for j in range(1, N):
         Y[r, j] = Y[r, j - 1] + X[r, j]
        """,
        ROWS,
    ),
    "scatter of rows": Natural(
        """
        for j in range(N):
         Y[Ids[r], j] += X[r, j]
        """,
        "X float32 R, N; Ids int32 R; Y float32 2, N",
    ),
    "total of all rows": Natural(
        """
        for j in range(N):
         Y[0] = T.max(Y[0], X[r, j] * T.float32(r))
        """,
        "X float32 R, N; Y float32 1",
    ),
    "histogram": Natural(
        """
        counts = T.alloc_buffer((32,), "int32", scope="shared")
        for i in range(32):
         counts[i] = 0
        for j in range(N):
         counts[X[r, j] + 8] += 1
        for i in range(32):
         Y[i] += counts[i]
        """,
        "X int32 R, N; Y int32 32",
    ),
}

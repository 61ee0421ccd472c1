"""Matrix instructions and collective loads, by which lane and slot holds which element."""

from __future__ import annotations

from dataclasses import dataclass

RoleBit = tuple[str, int]  # ("k", 2) is bit 2 of the k coordinate


def _bits(text: str) -> tuple[RoleBit, ...]:
    return tuple((word[0], int(word[1:] or 0)) for word in text.split())


@dataclass(frozen=True)
class Fragment:
    """The coordinate bit that each bit of the lane and of the slot sets; role "-" for none."""

    lanes: tuple[RoleBit, ...]
    slots: tuple[RoleBit, ...]

    @property
    def count(self) -> int:
        return 1 << len(self.slots)

    def coordinate(self, role: str, lane: int, slot: int) -> int:
        parts = ((lane, self.lanes), (slot, self.slots))
        return sum(
            (x >> i & 1) << b for x, bits in parts for i, (r, b) in enumerate(bits) if r == role
        )


def fragment(lanes: str, slots: str) -> Fragment:
    return Fragment(_bits(lanes), _bits(slots))


@dataclass(frozen=True)
class MatrixInstruction:
    """d[m, n] = a[m, k] * b[k, n] + c[m, n]."""

    name: str
    dtype: str
    a: Fragment
    b: Fragment
    d: Fragment
    symbol: str  # the LLVM intrinsic or the PTX instruction; empty if there is none
    carrier: str  # the LLVM type of an operand's elements
    accumulator: str = "float32"  # the type of c and d
    other_dtype: str = ""  # of b, if it differs from a's

    @property
    def dtypes(self) -> tuple[str, str]:
        return self.dtype, self.other_dtype or self.dtype

    @property
    def is_by_lanes(self) -> bool:
        """Whether it only stands for layouts, and each lane computes its own sums."""
        return not self.symbol

    def size(self, role: str) -> int:
        held = self.a if role in "mk" else self.b
        return 1 << sum(r == role for r, _ in held.lanes + held.slots)


@dataclass(frozen=True)
class CollectiveLoad:
    """Each lane names a run of elements in shared memory, and the wave deals them out.

    What lands in a lane's slot is chosen by bits of that lane ("l") and slot ("s"): `element` gives
    its position in a run, and `source` the lane that named the run.
    """

    name: str
    element: tuple[RoleBit, ...]
    source: tuple[RoleBit, ...]
    symbol: str
    element_bytes: int = 2

    @property
    def count(self) -> int:
        return 1 << sum(role == "s" for role, _ in self.element + self.source)


def _both_types(
    name: str, a: Fragment, d: Fragment, f16: str, bf16: str, bf16_carrier: str = "i16"
) -> tuple[MatrixInstruction, ...]:
    """AMD's instructions hold b as they hold a."""
    b = Fragment(tuple(("n" if r == "m" else r, bit) for r, bit in a.lanes), a.slots)
    return (
        MatrixInstruction(f"{name}_f16", "float16", a, b, d, f"llvm.amdgcn.{f16}", "half"),
        MatrixInstruction(f"{name}_bf16", "bfloat16", a, b, d, f"llvm.amdgcn.{bf16}", bf16_carrier),
    )


MFMA_16_RESULT = fragment("n0 n1 n2 n3 m2 m3", "m0 m1")
MFMA_32_RESULT = fragment("n0 n1 n2 n3 n4 m2", "m0 m1 m3 m4")

MFMA = (
    *_both_types(
        "mfma_32x32x8",
        fragment("m0 m1 m2 m3 m4 k2", "k0 k1"),
        MFMA_32_RESULT,
        "mfma.f32.32x32x8f16",
        "mfma.f32.32x32x8bf16.1k",
    ),
    *_both_types(
        "mfma_16x16x16",
        fragment("m0 m1 m2 m3 k2 k3", "k0 k1"),
        MFMA_16_RESULT,
        "mfma.f32.16x16x16f16",
        "mfma.f32.16x16x16bf16.1k",
    ),
)
# CDNA 1 takes bfloat16 at half the depth.
MFMA_CDNA1 = (
    *(instruction for instruction in MFMA if instruction.dtype == "float16"),
    *(
        _both_types(f"mfma_{shape}", fragment(lanes, "k0"), d, "", f"mfma.f32.{shape}bf16")[1]
        for shape, lanes, d in (
            ("32x32x4", "m0 m1 m2 m3 m4 k1", MFMA_32_RESULT),
            ("16x16x8", "m0 m1 m2 m3 k1 k2", MFMA_16_RESULT),
        )
    ),
)
MFMA_DOUBLE_K = (
    *_both_types(
        "mfma_32x32x16",
        fragment("m0 m1 m2 m3 m4 k3", "k0 k1 k2"),
        MFMA_32_RESULT,
        "mfma.f32.32x32x16.f16",
        "mfma.f32.32x32x16.bf16",
        "bfloat",
    ),
    *_both_types(
        "mfma_16x16x32",
        fragment("m0 m1 m2 m3 k3 k4", "k0 k1 k2"),
        MFMA_16_RESULT,
        "mfma.f32.16x16x32.f16",
        "mfma.f32.16x16x32.bf16",
        "bfloat",
    ),
)
WMMA_RDNA3 = _both_types(
    "wmma_16x16x16",
    fragment("m0 m1 m2 m3 -", "k0 k1 k2 k3"),
    fragment("n0 n1 n2 n3 m0", "m1 m2 m3"),
    "wmma.f32.16x16x16.f16.v8f32.v16f16",
    "wmma.f32.16x16x16.bf16.v8f32.v16i16",
)
WMMA_RDNA4 = _both_types(
    "wmma_16x16x16",
    fragment("m0 m1 m2 m3 k2", "k0 k1 k3"),
    fragment("n0 n1 n2 n3 m3", "m0 m1 m2"),
    "wmma.f32.16x16x16.f16.v8f32.v8f16",
    "wmma.f32.16x16x16.bf16.v8f32.v8i16",
)
MMA_SYNC = tuple(
    MatrixInstruction(
        f"mma_16x8x16_{short}",
        dtype,
        fragment("k1 k2 m0 m1 m2", "k0 m3 k3"),
        fragment("k1 k2 n0 n1 n2", "k0 k3"),
        fragment("n1 n2 m0 m1 m2", "n0 m3"),
        f"mma.sync.aligned.m16n8k16.row.col.f32.{short}.{short}.f32",
        "i32",
    )
    for dtype, short in (("float16", "f16"), ("bfloat16", "bf16"))
)


def lane_products(wave: int) -> tuple[MatrixInstruction, ...]:
    """For chips without matrix units: `lower/lane_products.py` computes these, lane by lane.

    `b` is held as the result is, so that one product's result is the next one's operand.
    """
    count = wave.bit_length() - 3  # lane bits above those of a quad
    columns = " ".join(f"n{bit}" for bit in range(count))
    a = fragment("m1 m2" + " -" * count, "k0 k1 k2 m0")
    b, d = fragment(f"k1 k2 {columns}", "k0"), fragment(f"m1 m2 {columns}", "m0")
    return (
        MatrixInstruction("dot2_f16", "float16", a, b, d, "", ""),
        MatrixInstruction("fma_bf16", "bfloat16", a, b, d, "", ""),
    )


LDMATRIX = (
    CollectiveLoad(
        "load_matrix",
        _bits("s0 l0 l1"),
        _bits("l2 l3 l4 s1 s2"),
        "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16.p3",
    ),
    CollectiveLoad(
        "load_matrix_of_bytes",
        _bits("s0 s1 l0 l1"),
        _bits("l2 l3 l4 s2 s3"),
        "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16.p3",
        element_bytes=1,
    ),
    CollectiveLoad(
        "load_matrix_transposed",
        _bits("l2 l3 l4"),
        _bits("s0 l0 l1 s1 s2"),
        "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.trans.b16.p3",
    ),
)
DS_READ_TRANSPOSED = (
    CollectiveLoad(
        "load_transposed",
        _bits("l0 l1"),
        _bits("l2 l3 s0 s1 l4 l5"),
        "llvm.amdgcn.ds.read.tr16.b64.v4i16",
    ),
)

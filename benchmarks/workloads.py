"""What is measured: shapes and types, with the work and the traffic that each implies."""

from __future__ import annotations

import fnmatch
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

_ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
_FP8_TYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
MASKS = ("full", "causal", "padded", "documents")
_DOCUMENT = 1000  # tokens


def shrunk(size: int, about: int) -> int:
    """A smaller size with the same remainder, so that it keeps its alignment and ragged edge."""
    return min(size, about + size % about)


@dataclass(frozen=True)
class Workload:
    group: str
    name: str
    dtype: str

    def __post_init__(self) -> None:
        if self.dtype not in _ELEMENT_BYTES:
            raise ValueError(f"dtype must be one of {', '.join(_ELEMENT_BYTES)}")
        for field in fields(self):
            value = getattr(self, field.name)
            least = 0 if field.default == 0 else 1
            if field.type == "int" and (type(value) is not int or value < least):
                raise ValueError(f"{field.name} must be an integer of at least {least}")

    @property
    def flops(self) -> int:
        return 0

    @property
    def elements(self) -> int:
        """Each input read once, and each output written once."""
        raise NotImplementedError

    @property
    def bytes(self) -> int:
        return self.elements * _ELEMENT_BYTES[self.dtype]

    @property
    def family(self) -> str:
        """Workloads of one family are likely to share their compiled kernels."""
        return f"{self.group}/{self.name}"

    def miniature(self) -> Workload:
        """One that takes the same path through the kernels, and is small enough to simulate."""
        raise NotImplementedError


@dataclass(frozen=True)
class Attention(Workload):
    """Causal attention over a paged cache whose pages are shuffled."""

    q_heads: int
    kv_heads: int
    head_size: int
    seqs: Sequence[Sequence[int]]  # (how many, query length, context length with the queries)
    block_size: int = 16
    window: int = 0  # the keys that a query sees, itself included; 0 for all
    softcap: float = 0.0
    cache_dtype: str = ""  # an fp8 type, or else as `dtype`
    value_size: int = 0  # 0: as `head_size`

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.lengths or not all(0 < queries <= keys for queries, keys in self.lengths):
            raise ValueError("seqs must hold [count, queries, context] with 0 < queries <= context")
        if self.q_heads % self.kv_heads:
            raise ValueError("q_heads must be a multiple of kv_heads")
        if self.cache_dtype not in ("", *_FP8_TYPES):
            raise ValueError(f"cache_dtype must be one of {', '.join(_FP8_TYPES)}")

    @property
    def is_latent(self) -> bool:
        """MLA, whose values are the first columns of its keys."""
        return self.head_size > 512

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def lengths(self) -> list[tuple[int, int]]:
        return [(queries, keys) for count, queries, keys in self.seqs for _ in range(count)]

    @property
    def pairs(self) -> int:
        """The (query row, key) pairs that the mask lets through."""
        return self.q_heads * sum(
            min(position + 1, self.window or keys)
            for queries, keys in self.lengths
            for position in range(keys - queries, keys)
        )

    @property
    def flops(self) -> int:
        return 2 * self.pairs * (self.head_size + (self.value_size or self.head_size))

    @property
    def bytes(self) -> int:
        queries, keys = map(sum, zip(*self.lengths, strict=True))
        both, size = (
            self.head_size + (self.value_size or self.head_size),
            _ELEMENT_BYTES[self.dtype],
        )
        cached = keys * self.kv_heads * (self.head_size if self.is_latent else both)
        return queries * self.q_heads * both * size + cached * (1 if self.cache_dtype else size)

    @property
    def family(self) -> str:
        shape = f"{self.q_heads}/{self.kv_heads}/{self.head_size}"
        return f"{self.group}/{shape}/{self.dtype}{self.cache_dtype}"

    def miniature(self) -> Workload:
        seqs = [(1, min(queries, 70), min(keys, 400)) for _, queries, keys in self.seqs]
        heads = min(self.kv_heads, 1 if max(queries for _, queries, _ in seqs) > 8 else 2)
        group = self.q_heads // self.kv_heads
        return replace(self, seqs=seqs, kv_heads=heads, q_heads=heads * group)


@dataclass(frozen=True)
class DenseAttention(Workload):
    """Self-attention on [batch, heads, length, size] tensors.

    Every mask but "full" is causal. "padded" also hides the last quarter of the keys, and is passed
    as a boolean matrix. "documents" hides other documents' keys, and is passed as a function.
    """

    batch: int
    heads: int
    length: int
    head_size: int
    mask: str = "full"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask not in MASKS:
            raise ValueError(f"mask must be one of {', '.join(MASKS)}")

    @property
    def keys(self) -> int:
        """Those that are not padding."""
        return max(self.length * 3 // 4, 1) if self.mask == "padded" else self.length

    @property
    def document(self) -> int:
        return _DOCUMENT if self.mask == "documents" else self.length

    @property
    def flops(self) -> int:
        seen = (min(i % self.document + 1, self.keys) for i in range(self.length))
        pairs = self.length**2 if self.mask == "full" else sum(seen)
        return 4 * self.batch * self.heads * pairs * self.head_size

    @property
    def elements(self) -> int:
        return 4 * self.batch * self.heads * self.length * self.head_size

    def miniature(self) -> Workload:
        return replace(self, batch=1, heads=1, length=min(self.length, 300))


@dataclass(frozen=True)
class Training(Workload):
    """Causal self-attention, forward and backward."""

    batch: int
    q_heads: int
    kv_heads: int
    length: int
    head_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.q_heads % self.kv_heads:
            raise ValueError("q_heads must be a multiple of kv_heads")

    @property
    def flops(self) -> int:
        """Seven products, each over half of the scores."""
        return 7 * self.batch * self.q_heads * self.length**2 * self.head_size

    @property
    def elements(self) -> int:
        return 4 * self.batch * (self.q_heads + self.kv_heads) * self.length * self.head_size

    def miniature(self) -> Workload:
        group = self.q_heads // self.kv_heads
        return replace(self, batch=1, q_heads=group, kv_heads=1, length=min(self.length, 150))


@dataclass(frozen=True)
class Permute(Workload):
    shape: Sequence[int]
    order: Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        if sorted(self.order) != list(range(len(self.shape))) or min(self.shape, default=0) < 1:
            raise ValueError("shape must hold positive sizes, and order each dimension once")

    @property
    def elements(self) -> int:
        return 2 * math.prod(self.shape)

    def miniature(self) -> Workload:
        inner = (len(self.shape) - 1, self.order[-1])
        shape = [shrunk(size, 128 if i in inner else 2) for i, size in enumerate(self.shape)]
        return replace(self, shape=shape)


@dataclass(frozen=True)
class Gemm(Workload):
    m: int
    n: int
    k: int
    b_transposed: bool = False

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def elements(self) -> int:
        return self.m * self.k + self.k * self.n + self.m * self.n

    def miniature(self) -> Workload:
        return replace(self, m=shrunk(self.m, 256), n=shrunk(self.n, 256), k=shrunk(self.k, 256))


@dataclass(frozen=True)
class Convolution(Workload):
    """Square images and filters, both in one layout."""

    batch: int
    channels: int
    side: int
    filters: int
    filter_side: int
    stride: int = 1
    padding: int = 0
    layout: str = "nhwc"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layout not in ("nhwc", "nchw"):
            raise ValueError("layout must be nhwc or nchw")

    @property
    def _pixels_out(self) -> int:
        side = (self.side + 2 * self.padding - self.filter_side) // self.stride + 1
        return self.batch * side**2

    @property
    def _weights(self) -> int:
        return self.filters * self.channels * self.filter_side**2

    @property
    def flops(self) -> int:
        return 2 * self._pixels_out * self._weights

    @property
    def elements(self) -> int:
        image = self.batch * self.channels * self.side**2
        return image + self._weights + self._pixels_out * self.filters

    def miniature(self) -> Workload:
        side = min(self.side, max(12, self.filter_side))
        channels, filters = shrunk(self.channels, 64), shrunk(self.filters, 128)
        return replace(
            self, batch=min(self.batch, 2), side=side, channels=channels, filters=filters
        )


@dataclass(frozen=True)
class Ceiling(Workload):
    """The card's own bandwidth, for a sum or for an elementwise copy."""

    writes: bool
    size: int = 1 << 29

    @property
    def elements(self) -> int:
        return self.size * (2 if self.writes else 1)


READ = Ceiling("ceiling", "read", "float32", writes=False)
COPY = Ceiling("ceiling", "copy", "float32", writes=True)
# The groups that memory bounds, and the ceiling that each is held against.
CEILINGS = {"decode": READ, "decode_sweep": READ, "permute": COPY, "drawn_permute": COPY}

_KINDS: dict[str, type[Workload]] = {
    "prefill": Attention,
    "decode": Attention,
    "decode_sweep": Attention,
    "serving": Attention,
    "mla": Attention,
    "dense": DenseAttention,
    "training": Training,
    "permute": Permute,
    "gemm": Gemm,
    "conv": Convolution,
}


def _sweep(
    heads: list[int],
    head_size: list[int],
    query_len: list[int],
    context_len: list[int],
    sequences: int = 1,
    **shared: Any,
) -> Iterator[dict[str, Any]]:
    for count, size, queries, keys in itertools.product(heads, head_size, query_len, context_len):
        yield {
            "name": f"h{count}-d{size}-q{queries}-c{keys}",
            "q_heads": count,
            "kv_heads": count,
            "head_size": size,
            "seqs": [[sequences, queries, keys]],
            **shared,
        }


def load(path: Path | None = None) -> list[Workload]:
    """The workloads of a JSON file, or the shipped ones."""
    path = path or Path(__file__).with_name("workloads.json")
    try:
        groups = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(groups, dict):
        raise ValueError(f"{path} must hold an object with a list of workloads for each group")
    groups.pop("about", None)
    workloads = []
    for group, entries in groups.items():
        if group not in _KINDS:
            raise ValueError(f"{path}: unknown group '{group}'; use {', '.join(_KINDS)}")
        try:
            listed = _sweep(**entries) if group == "decode_sweep" else entries
            workloads += [_KINDS[group](group=group, **entry) for entry in listed]
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: a workload of '{group}' is malformed: {error}") from None
    return workloads


def select(workloads: Sequence[Workload], patterns: Sequence[str]) -> list[Workload]:
    """Those whose group or name fits one of the shell-style patterns; all if there is none."""

    def fits(workload: Workload, pattern: str) -> bool:
        return any(fnmatch.fnmatchcase(text, pattern) for text in (workload.group, workload.name))

    for pattern in patterns:
        if not any(fits(workload, pattern) for workload in workloads):
            raise ValueError(f"no workload or group is called '{pattern}': see `bench --list`")
    return [w for w in workloads if any(fits(w, pattern) for pattern in patterns or ["*"])]

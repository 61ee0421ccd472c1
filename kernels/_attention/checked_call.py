"""One attention call, checked: what selects its program, and what is passed to that."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch

import memhammer as mh
from memhammer.kernels._attention.scores import modifiers
from memhammer.kernels._attention.scores.tracing import Table, Term, dtype_name

HALF_TYPES = ("float16", "bfloat16")
FP8_TYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
LARGEST_HEAD, LARGEST_VALUE = 576, 512
_FLOATS = (*HALF_TYPES, "float32", "float64")
MOST_KEYS = 1 << 29  # in a sequence
ENDLESS_WINDOW = 1 << 30


@dataclass(frozen=True)
class Config:
    """All that a program is specialized on. No length, batch size or head count is in it."""

    dtype: str  # of the products' operands, and unless said otherwise of q and out
    cache_dtype: str
    size: int  # of a head of q and k
    value_size: int
    group: int  # query heads for each kv head
    page_size: int  # 0: dense [batch, heads, length, size] tensors, with no table
    cache_step: int  # rows of k and v are contiguous, and this many elements divide their strides
    query_step: int  # the same for q and out; 1 promises nothing, not even contiguous rows
    causal: bool
    windowed: bool
    lse: bool
    plain: bool  # the logit is the product times a positive scale, and no more
    score: Term
    mask: Term
    custom: modifiers.Custom
    tables: tuple[Table, ...]  # the optional tensors, but for those of `custom`
    packed: bool = False  # pages of one key, which follow each other from `cu_seqlens_k` on
    query_dtype: str = ""
    out_dtype: str = ""
    spanned: bool = False  # a table of each query's first and last key replaces causal and window
    plain_but_for_mask: bool = False  # a custom mask is all that keeps it from being plain
    summarized: bool = False  # each tile has a list of the chunks of keys that its mask leaves

    @property
    def is_latent(self) -> bool:
        """So large a head is taken only where v is the first columns of k."""
        return self.size > LARGEST_VALUE

    def __hash__(self) -> int:
        return hash((self.dtype, self.size, self.group, self.page_size, self.plain, self.windowed))


class Spans(NamedTuple):
    """Masks that leave each query one run of keys, other than causal and window alone do."""

    ranges: torch.Tensor | None  # [sequence, range, (first, last)], whose tokens see each other
    ranges_keep_window: bool
    lookback: int  # if not -1, a query sees so many chunks before its own, which fill the window


class Call(NamedTuple):
    arch: str
    config: Config
    tensors: Mapping[str, torch.Tensor]  # q, k, v, out; cu_seqlens_q, seqused_k, block_table; ...
    arguments: tuple[Any, ...]  # for the parameters that `programs.operands.Operands` declares
    max_seqlen_q: int | None  # None if the caller did not say
    max_seqlen_k: int | None  # only a hint: it may be stale when a graph is replayed
    window: int  # 0: none
    spans: Spans | None = None
    mask_summary: torch.Tensor | None = None

    @property
    def sequences(self) -> int:
        return self.tensors["seqused_k" if self.config.page_size else "q"].shape[0]

    @property
    def tokens(self) -> int:
        """The rows of a ragged q, or of one sequence of a dense one."""
        return self.tensors["q"].shape[0 if self.config.page_size else 2]

    @property
    def max_queries(self) -> int:
        return max(
            min(self.tokens, self.tokens if self.max_seqlen_q is None else self.max_seqlen_q), 1
        )

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        k = self.tensors["k"]
        if not self.config.page_size or self.config.packed:
            return k.shape[0 if self.config.packed else 2]
        return self.tensors["block_table"].shape[1] * k.shape[1] * min(k.shape[0], 1)

    def lengths(self, bounded: bool = True) -> tuple[Any, ...]:
        """For the parameters of `AnyLengths`. If `bounded`, they heed causal and window."""
        behind = self.window - 1 if self.window and bounded else ENDLESS_WINDOW
        ahead = 0 if self.config.causal and bounded else behind
        rest = self.tokens, self.capacity, self.config.group, behind, ahead
        if self.config.page_size:
            return self.tensors["cu_seqlens_q"], self.tensors["seqused_k"], *rest
        return self.sequences, *rest


class _Kind(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def checked_call(
    tensors: Mapping[str, Any],
    scale: float,
    causal: bool,
    window: int = 0,
    softcap: float = 0.0,
    alibi_sqrt: bool = False,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    custom: modifiers.Custom = modifiers.NO_CUSTOM,
    spans: Spans | None = None,
) -> Call:
    """Check a call. `tensors` holds what is present of these, in this order:

    q, k, v, out, cu_seqlens_q, seqused_k, block_table (these three unless dense), lse,
    alibi_slopes, qq_bias, sinks, q_descale, k_descale, v_descale, output_scale,
    attn_mask, dropout_seed, dropout_p, and then the tables of `custom`. Packed sequences have
    cu_seqlens_k in place of block_table. A mask_summary may stand anywhere after q.
    """
    if spans:
        tensors = {
            **tensors,
            "key_spans": _room_for_spans(spans, tensors["q"], tensors["seqused_k"]),
        }
    facts: list[Any] = []  # flat, since this runs before every launch
    try:
        for t in tensors.values():
            facts += t.dtype, t.shape, t.stride(), t.device
    except AttributeError:
        for name, tensor in tensors.items():
            require_tensor(name, tensor)
        raise
    k, v = tensors["k"], tensors["v"]
    are_aliases = torch._C._is_alias_of(k, v)  # type: ignore[attr-defined]
    shares_memory = are_aliases and k.storage_offset() == v.storage_offset()
    config = _configure(
        scale, causal, window > 0, softcap, alibi_sqrt, custom, shares_memory, (*tensors,), *facts
    )
    if (summary := tensors.get("mask_summary")) is not None:
        tensors = {name: t for name, t in tensors.items() if name != "mask_summary"}
    window, arch = min(window, ENDLESS_WINDOW), mh.current_arch(tensors["q"], "q")
    arguments = (*tensors.values(), scale, softcap, window)
    return Call(
        arch, config, tensors, arguments, max_seqlen_q, max_seqlen_k, window, spans, summary
    )


def _room_for_spans(spans: Spans, q: torch.Tensor, seqused_k: torch.Tensor) -> torch.Tensor:
    require_tensor("q", q, 3)
    require_tensor("seqused_k", seqused_k, 1)
    if (ranges := spans.ranges) is not None:
        name = "mm_prefix_range"
        require_tensor(name, ranges)
        kinds = {name: _Kind(dtype_name(ranges.dtype), tuple(ranges.shape), ranges.stride())}
        rows, *_ = _expect(kinds, name, ("int32", "int64"), "sequences", "ranges", 2)
        if rows < len(seqused_k):
            raise ValueError(f"'{name}' has {rows} rows, too few for {len(seqused_k)} sequences")
        if ranges.device != q.device:
            raise ValueError(f"'{name}' is on {ranges.device}, but 'q' is on {q.device}")
    return q.new_empty((len(q), 2), dtype=torch.int32)


def require_tensor(name: str, value: Any, rank: int | None = None) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"'{name}' must be a PyTorch tensor, not {type(value).__name__}")
    if rank is not None and value.dim() != rank:
        raise ValueError(f"'{name}' must have {rank} dimensions, not shape {(*value.shape,)}")


def number(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"'{name}' must be a number, not {type(value).__name__}")
    if not -math.inf < cast(float, value) < math.inf:
        raise ValueError(f"'{name}' must be finite, not {value}")
    return float(value)


def integer(name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"'{name}' must be an integer, not {type(value).__name__}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if type(value) is not bool and (isinstance(value, torch.Tensor) or value not in (0, 1)):
        raise TypeError(
            f"'{name}' must be True or False; a {type(value).__name__} is not supported"
        )
    return bool(value)


def present(**tensors: Any) -> dict[str, Any]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


@functools.lru_cache(maxsize=4096)
def _configure(
    scale: float,
    causal: bool,
    windowed: bool,
    softcap: float,
    alibi_sqrt: bool,
    custom: modifiers.Custom,
    shares_memory: bool,
    names: tuple[str, ...],
    *facts: Any,
) -> Config:
    kinds, home = {}, facts[3]
    for position, name in enumerate(names):
        dtype, shape, strides, device = facts[4 * position : 4 * position + 4]
        kinds[name] = _Kind(dtype_name(dtype), tuple(shape), strides)
        if device != home:
            what = "a tensor of score_mod or mask_mod" if "captured" in name else f"'{name}'"
            raise ValueError(f"{what} is on {device}, but 'q' is on {home}")
    paged, packed = "seqused_k" in kinds, "cu_seqlens_k" in kinds
    group = _check_operands(kinds, paged)
    if paged and not packed:
        _check_batch(kinds)
    _check_capacity(kinds, paged)
    tables = _check_tables(kinds)
    score = modifiers.builtin_score(softcap, alibi_sqrt, tables)
    q, k, v, out = (kinds[name] for name in ("q", "k", "v", "out"))
    limits = stride_limits(paged).items()
    far = any(x.shape[axis] > 1 and x.strides[axis] >= n for x in (k, v) for axis, n in limits)
    changed = (
        score != modifiers.SCORE.term or custom.score or {"q_descale", "k_descale"} & {*tables}
    )
    plain = not changed and 1e-12 < scale < 1e3
    strides = zip(k.shape, k.strides, v.strides, strict=True)
    is_inside = shares_memory and all(size == 1 or a == b for size, a, b in strides)
    if k.shape[-1] > LARGEST_VALUE and not is_inside:
        raise ValueError(
            f"with a head size above {LARGEST_VALUE}, 'v' must be a view of the first columns of "
            "'k', such as k[..., :512]"
        )
    dtype = q.dtype if q.dtype in HALF_TYPES else "float16"  # which holds every fp8 number
    spanned = "key_spans" in tables
    config = Config(
        dtype,
        k.dtype,
        q.shape[-1],
        v.shape[-1],
        group,
        k.shape[1] if paged else 0,
        1 if far else _step(k, v),
        _step(q, out),
        causal,
        windowed,
        "lse" in kinds,
        plain and not custom.mask,
        score,
        modifiers.span_mask(tables["key_spans"])
        if spanned
        else modifiers.builtin_mask(causal, windowed, tables.get("attn_mask")),
        custom,
        (*tables.values(),),
        packed,
        query_dtype="" if q.dtype == dtype else q.dtype,
        out_dtype="" if out.dtype == dtype else out.dtype,
        spanned=spanned,
        plain_but_for_mask=plain and bool(custom.mask),
    )
    return _shared(config)


@functools.cache
def _shared(config: Config) -> Config:
    """One object for equal configurations, so that looking up a program compares no fields."""
    return config


def _expect(
    kinds: Mapping[str, _Kind], name: str, dtypes: tuple[str, ...], *shape: int | str
) -> tuple[int, ...]:
    """A size that is given by a word may be anything."""
    kind = kinds[name]
    if kind.dtype not in dtypes:
        raise TypeError(f"'{name}' must be {' or '.join(dtypes)}, not {kind.dtype}")
    if len(shape) != len(kind.shape) or any(
        isinstance(a, int) and a != b for a, b in zip(shape, kind.shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"'{name}' must have shape [{wanted}], not {list(kind.shape)}")
    return kind.shape


def _check_operands(kinds: Mapping[str, _Kind], paged: bool) -> int:
    axes = ("tokens", "heads") if paged else ("batch", "heads", "length")
    *rows, size = _expect(kinds, "q", (*HALF_TYPES, *FP8_TYPES), *axes, "size")
    dtype = kinds["q"].dtype
    is_half = dtype in HALF_TYPES
    cache = ("pages", "block size", "kv heads") if paged else (rows[0], "kv heads", "length")
    *slots, _ = _expect(kinds, "k", (dtype, *FP8_TYPES) if is_half else FP8_TYPES, *cache, size)
    *_, value_size = _expect(kinds, "v", (kinds["k"].dtype,), *slots, "size")
    plain_outputs = (dtype,) if is_half else HALF_TYPES
    scaled_outputs = FP8_TYPES if "output_scale" in kinds else ()
    if kinds["out"].dtype in FP8_TYPES and not scaled_outputs:
        raise TypeError("an fp8 'out' needs a scale: 'output_scale', or 'out_scale'")
    _expect(kinds, "out", (*plain_outputs, *scaled_outputs), *rows, value_size)
    for name, n, largest in (("q", size, LARGEST_HEAD), ("v", value_size, LARGEST_VALUE)):
        if n % 8 or not 0 < n <= largest:
            raise ValueError(
                f"the head size of '{name}' must be a multiple of 8 up to {largest}, not {n}"
            )
    heads, kv_heads = rows[1], slots[2 if paged else 1]
    if not heads or not kv_heads or heads % kv_heads:
        raise ValueError(f"the {heads} heads of 'q' are no multiple of the {kv_heads} of 'k'")
    if paged and not slots[1]:
        raise ValueError("'k' has a block size of 0")
    return heads // kv_heads


def _check_batch(kinds: Mapping[str, _Kind]) -> None:
    """A server's buffers may have more rows than the batch has sequences."""
    (sequences,) = _expect(kinds, "seqused_k", ("int32",), "sequences")
    (starts,) = _expect(kinds, "cu_seqlens_q", ("int32",), "sequences + 1")
    rows, _ = _expect(kinds, "block_table", ("int32",), "sequences", "pages")
    for name, count, least in (("cu_seqlens_q", starts, 1), ("block_table", rows, 0)):
        if count < sequences + least:
            raise ValueError(
                f"'{name}' has {count} rows, too few for the {sequences} sequences of 'seqused_k'"
            )
    for name in ("cu_seqlens_q", "seqused_k", "block_table"):
        kind = kinds[name]
        if kind.shape[-1] > 1 and kind.strides[-1] != 1 and 0 not in kind.shape:
            raise ValueError(f"'{name}' must be contiguous in its last dimension")


def _check_capacity(kinds: Mapping[str, _Kind], paged: bool) -> None:
    name, keys = "k", kinds["k"].shape[0 if paged else 2]
    if table := kinds.get("block_table"):
        name, keys = "block_table", table.shape[1] * kinds["k"].shape[1]
    if keys > MOST_KEYS:
        raise ValueError(f"'{name}' has room for {keys} keys, and the limit is {MOST_KEYS}")


def _check_tables(kinds: Mapping[str, _Kind]) -> dict[str, Table]:
    heads = kinds["q"].shape[1]
    shapes: dict[str, tuple[int | str, ...] | None] = {
        "alibi_slopes": (heads,),
        "qq_bias": ("queries", "queries"),
        "sinks": (heads,),
        "q_descale": None,
        "k_descale": None,
        "v_descale": None,
        "output_scale": None,
    }
    tables = {}
    for name, shape in shapes.items():
        if kind := kinds.get(name):
            if 0 in _expect(kinds, name, _FLOATS, *shape or kind.shape):
                raise ValueError(f"'{name}' is empty")
            tables[name] = Table(name, kind.dtype, len(kind.shape))
    if "key_spans" in kinds:
        tables["key_spans"] = Table("key_spans", "int32", 2)
    if kind := kinds.get("attn_mask"):
        _expect(kinds, "attn_mask", ("bool", *_FLOATS), *kind.shape)
        tables["attn_mask"] = Table("attn_mask", kind.dtype, len(kind.shape))
    for name in ("dropout_seed", "dropout_p"):
        if kind := kinds.get(name):
            tables[name] = Table(name, kind.dtype, len(kind.shape))
    return tables


def stride_limits(paged: bool) -> dict[int, int]:
    """For the axes of k and v that lead from key to key, the strides that keep addresses cheap."""
    return {0: 1 << 30, 1: 1 << 24} if paged else {2: 1 << 24}


def _step(*kinds: _Kind) -> int:
    """The elements that may be moved at once: 16 bytes, else 8 elements, else 1."""
    if any(kind.strides[-1] != 1 and 0 not in kind.shape for kind in kinds):
        return 1
    strides = [s for k in kinds for n, s in zip(k.shape[:-1], k.strides, strict=False) if n > 1]
    widest = 16 if kinds[0].dtype in FP8_TYPES else 8
    step = math.gcd(widest, *strides, *(kind.shape[-1] for kind in kinds))
    return step if step >= 8 else 1

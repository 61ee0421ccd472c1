"""Paged batches as untidy as a server's, and their attention in float64."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

import torch

TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 2.5e-2}
OPERANDS = ("q", "k", "v", "cu_seqlens_q", "seqused_k", "block_table")


@dataclass(frozen=True)
class Batch:
    lengths: Any = ((21, 70), (1, 33))  # (queries, keys) of each sequence
    heads: int = 4
    kv_heads: int = 2
    size: int = 32
    value_size: int = 0  # 0: the same
    block: int = 16
    dtype: torch.dtype = torch.float16
    fp8: torch.dtype | None = None
    layout: str = "nhd"  # or "hnd", "packed", "any", "latent" (v is the first columns of k)
    scale: float = 0.125
    causal: bool = True
    window: int = 0
    softcap: float = 0.0
    alibi: str = ""  # or "linear", "sqrt"
    qq_bias: bool = False
    sinks: bool = False
    score_mod: Any = None
    mask_mod: Any = None

    def build(self, seed=0, device="cpu", rounded=lambda q: q):
        """Pages are shuffled, unseen slots hold NaN, and unused table entries hold -1."""
        rng = torch.Generator().manual_seed(seed)

        def normal(*shape):
            return torch.randn(shape, generator=rng).to(device)

        counts = [-(-keys // self.block) for _, keys in self.lengths]
        starts = torch.tensor([0, *(n for n, _ in self.lengths)]).cumsum(0).tolist()
        sizes = (self.size, self.value_size or self.size)
        q, out = (self._strided(starts[-1], self.heads, n, device=device) for n in sizes)
        q.copy_(rounded(normal(*q.shape)))
        caches = self._caches(sum(counts) + 1, sizes, device)
        pages = torch.randperm(sum(counts) + 1, generator=rng)[1:].to(device).split(counts)
        table = torch.full((len(counts), max(counts) + 1), -1, dtype=torch.int32, device=device)
        given = {
            "alibi_slopes": normal(self.heads).abs() / 8 if self.alibi else None,
            "qq_bias": normal(12, 12) if self.qq_bias else None,
            "sinks": normal(self.heads) if self.sinks else None,
        }
        descales = (0.25, 0.25 if self.layout == "latent" else 0.125) if self.fp8 else (1, 1)
        results = []
        for s, (_, keys) in enumerate(self.lengths):
            table[s, : counts[s]] = pages[s]
            stored = [
                (normal(keys, self.kv_heads, n) / by).to(caches[0].dtype)
                for n, by in zip(sizes, descales, strict=True)
            ]
            if self.layout == "latent":
                stored[1] = stored[0][..., : sizes[1]]
            k, v = (x.double() * by for x, by in zip(stored, descales, strict=True))
            *result, seen = self._attend(q[starts[s] : starts[s + 1]].double(), k, v, **given)
            results.append(result)
            live = seen.nonzero()[:, 0]
            for cache, x in zip(caches, stored, strict=True):
                bits = torch.uint8 if self.fp8 else self.dtype
                cache.view(bits)[pages[s][live // self.block], live % self.block] = x.view(bits)[
                    live
                ]
        as_int32 = {"dtype": torch.int32, "device": device}
        arguments = {
            **{"q": q, "k": caches[0], "v": caches[1], "out": out, "block_table": table},
            "cu_seqlens_q": torch.tensor(starts, **as_int32),
            "seqused_k": torch.tensor([n for _, n in self.lengths], **as_int32),
            "max_seqlen_q": max(n for n, _ in self.lengths),
            "max_seqlen_k": max(n for _, n in self.lengths),
            **{"softmax_scale": self.scale, "causal": self.causal, "softcap": self.softcap},
            "window_size": (self.window - 1, 0) if self.window else (-1, -1),
            "q_descale": None,
            "k_descale": torch.tensor(descales[0], device=device).expand(
                len(counts), self.kv_heads
            ),
            "v_descale": torch.tensor(descales[1], device=device).expand(
                len(counts), self.kv_heads
            ),
            "kv_quant_mode": int(bool(self.fp8)),
            "use_alibi_sqrt": self.alibi == "sqrt",
            **given,
        }
        return Built(arguments, *(torch.cat(parts) for parts in zip(*results, strict=True)))

    def _strided(self, *shape, device, dtype=None):
        nan = torch.full((*shape, 1 + (self.layout == "any")), torch.nan, device=device)
        return nan.to(dtype or self.dtype)[..., 0]

    def _caches(self, pages, sizes, device):
        kind = {"dtype": self.fp8, "device": device}
        if self.layout == "packed":
            return self._strided(pages, self.block, self.kv_heads, sum(sizes), **kind).split(
                sizes, 3
            )
        if self.layout == "latent":
            k = self._strided(pages, self.block, self.kv_heads, sizes[0], **kind)
            return k, k[..., : sizes[1]]
        if self.layout == "hnd":
            shape = (pages, self.kv_heads, self.block)
            return [self._strided(*shape, n, **kind).transpose(1, 2) for n in sizes]
        return [self._strided(pages, self.block, self.kv_heads, n, **kind) for n in sizes]

    def _attend(self, q, k, v, alibi_slopes, qq_bias, sinks):
        k, v = (x.repeat_interleave(self.heads // self.kv_heads, 1) for x in (k, v))
        past = len(k) - len(q)
        counts = (self.heads, len(q), len(k))
        head, token, key = torch.meshgrid(
            *(torch.arange(n, device=q.device) for n in counts), indexing="ij"
        )
        query = past + token
        score = torch.einsum("ihd,jhd->hij", q, k) * self.scale
        if self.softcap:
            score = self.softcap * (score / self.softcap).tanh()
        if self.alibi:
            offset = key - past if self.alibi == "linear" else -(query - key).relu().sqrt()
            score = score + alibi_slopes[head].double() * offset
        if self.qq_bias:
            n = min(len(q), len(qq_bias))
            score[:, :n, max(past, 0) : max(past + n, 0)] += qq_bias[:n, max(-past, 0) : n]
        seen = (key <= query) | (not self.causal)
        if self.window:
            seen &= (query - key).abs() < self.window
        if self.mask_mod:
            seen &= self.mask_mod(head, query, key)
        if self.score_mod:
            score = self.score_mod(score, head, query, key)
        score = score.masked_fill(~seen, -torch.inf)
        lse = score.logsumexp(2)
        if self.sinks:
            lse = torch.logaddexp(lse, sinks[:, None].double())
        weights = (score - lse[..., None]).exp().nan_to_num()
        return torch.einsum("hij,jhd->ihd", weights, v), lse.T, seen.any(0).any(0)


@dataclass
class Built:
    arguments: dict = field(repr=False)  # of unified_attention
    want: torch.Tensor
    want_lse: torch.Tensor

    @property
    def operands(self):
        return [self.arguments[name] for name in OPERANDS]

    def check(self, out=None):
        out = self.arguments["out"] if out is None else out
        torch.testing.assert_close(out.double(), self.want, rtol=0, atol=TOLERANCE[out.dtype])


def random_lengths(rng, most_queries, most_keys):
    counts = [
        rng.choice([0, 1, 1, 3, rng.randint(2, most_queries)]) for _ in range(rng.randint(1, 4))
    ]
    lengths = [(n, n + rng.choice([0, rng.randrange(most_keys)])) for n in counts]
    lengths.insert(rng.randrange(len(lengths)), (n := rng.randint(1, most_queries), n + 20))
    return tuple(lengths)


def random_batch(seed):
    rng = random.Random(seed)
    kv_heads, size = rng.randint(1, 2), rng.choice([8, 24, 40, 64, 72, 96, 128, 192, 256])
    batch = Batch(
        lengths=random_lengths(rng, 20, 90),
        heads=kv_heads * rng.choice([1, 2, 3, 4, 5, 7]),
        kv_heads=kv_heads,
        size=size,
        block=rng.choice([1, 8, 16, 48, 544]),
        dtype=rng.choice([torch.float16, torch.bfloat16]),
        layout=rng.choice(["nhd", "hnd", "packed"]),
        scale=size**-0.5,
    )
    options = {
        "value_size": rng.choice([16, 56, 128]),
        "fp8": rng.choice([torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]),
        "causal": False,
        "window": rng.randint(1, 60),
        "softcap": rng.choice([2.0, 30.0, 1000.0]),
        "alibi": rng.choice(["linear", "sqrt"]),
        "qq_bias": True,
        "sinks": True,
    }
    return replace(batch, **{name: x for name, x in options.items() if rng.random() < 0.3})

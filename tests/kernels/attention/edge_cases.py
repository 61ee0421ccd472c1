"""Edge cases for paged attention, with their inputs and a float64 reference.

Each is a kind of fault that users of other attention kernels have reported. Every input is
hostile in the ways that a real server's is: pages are shuffled, cache slots that no query may
see hold NaN, table entries past a sequence's end hold -1, and the output starts as NaN.
"""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Case:
    seqs: list[tuple[int, int]]  # (query length, context length including the queries)
    heads: tuple[int, int] = (4, 2)
    head_size: int = 64
    block_size: int = 16
    dtype: torch.dtype = torch.float16
    cache: str = "separate"  # or "paired" [pages, 2, ...], "packed" [..., 2 * head_size], "hnd"
    fused_qkv: bool = False  # q is a slice of a wider projection
    causal: bool = True
    window: int = 0  # keys that a query sees, itself included
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    q_gain: float = 1.0
    first_page: int = 0  # pages below it are never touched, so they cost no memory

    def _empty_caches(self, pages: int) -> tuple[torch.Tensor, torch.Tensor]:
        b, h, d = self.block_size, self.heads[1], self.head_size
        if self.cache == "paired":
            return torch.empty(pages, 2, b, h, d, dtype=self.dtype).unbind(1)
        if self.cache == "packed":
            return torch.empty(pages, b, h, 2 * d, dtype=self.dtype).split(d, -1)
        if self.cache == "hnd":
            return torch.empty(2, pages, h, b, d, dtype=self.dtype).transpose(2, 3).unbind(0)
        return torch.empty(2, pages, b, h, d, dtype=self.dtype).unbind(0)

    def build(self, seed: int = 0) -> tuple[dict[str, Any], torch.Tensor]:
        """Keyword arguments for vLLM's `unified_attention`, and the right `out`."""
        torch.manual_seed(seed)
        (hq, hkv), d, b = self.heads, self.head_size, self.block_size
        q_lens, k_lens = zip(*self.seqs, strict=True)
        q = torch.randn(sum(q_lens), hq + 2 * hkv * self.fused_qkv, d) * self.q_gain
        q = q.to(self.dtype)[:, :hq]
        counts = [-(-k // b) for k in k_lens]
        k_cache, v_cache = self._empty_caches(self.first_page + sum(counts) + 1)
        k_cache[self.first_page :] = v_cache[self.first_page :] = torch.nan
        table = torch.full((len(counts), max(*counts, 1)), -1, dtype=torch.int32)
        pages = (self.first_page + 1 + torch.randperm(sum(counts))).split(counts)
        slopes = 0.5 ** torch.arange(1.0, hq + 1) if self.alibi else None
        sinks = torch.randn(hq) if self.sinks else None

        want = []
        for row, ids, queries, k_len in zip(table, pages, q.split(q_lens), k_lens, strict=True):
            row[: len(ids)] = ids
            k, v = torch.randn(2, k_len, hkv, d).to(self.dtype)
            key = torch.arange(k_len)
            distance = key - (k_len - len(queries) + torch.arange(len(queries)))[:, None]
            seen = distance <= (0 if self.causal else k_len)
            if self.window:
                seen &= distance.abs() < self.window
            live = key[seen.any(0)]
            k_cache[ids[live // b], live % b], v_cache[ids[live // b], live % b] = k[live], v[live]

            k, v = (x.double().repeat_interleave(hq // hkv, 1) for x in (k, v))
            scores = torch.einsum("ihd,jhd->hij", queries.double(), k) * d**-0.5
            if self.softcap:
                scores = self.softcap * torch.tanh(scores / self.softcap)
            if slopes is not None:
                scores += slopes[:, None, None] * (key - (k_len - len(queries)))
            sink = torch.full((hq,), -torch.inf) if sinks is None else sinks
            sink = sink.double()[:, None, None].expand(hq, len(queries), 1)
            weights = torch.cat([scores.masked_fill(~seen, -torch.inf), sink], -1).softmax(-1)
            want.append(torch.einsum("hij,jhd->ihd", weights[..., :-1].nan_to_num(), v))

        kwargs = {
            "q": q,
            "k": k_cache,
            "v": v_cache,
            "out": torch.full(q.shape, torch.nan, dtype=self.dtype),
            "cu_seqlens_q": torch.tensor((0, *q_lens)).cumsum(0).int(),
            "max_seqlen_q": max(q_lens),
            "seqused_k": torch.tensor(k_lens).int(),
            "max_seqlen_k": max(k_lens),
            "softmax_scale": d**-0.5,
            "causal": self.causal,
            "window_size": (self.window - 1, 0) if self.window else (-1, -1),
            "block_table": table,
            "softcap": self.softcap,
            "q_descale": None,
            "k_descale": None,
            "v_descale": None,
            "alibi_slopes": slopes,
            "sinks": sinks,
        }
        return kwargs, torch.cat(want)


CASES = {
    "mixed_batch": Case(
        [(70, 70), (1, 130), (19, 83), (1, 1)], heads=(8, 2), head_size=128, dtype=torch.bfloat16
    ),
    "one_key": Case([(1, 1)], heads=(1, 1)),
    "padding_sequence_without_keys": Case([(1, 5), (1, 5), (1, 0)]),
    "sequence_without_queries": Case([(0, 16), (2, 16)]),
    "five_heads_per_kv_head": Case([(4, 4), (30, 45)], heads=(5, 1)),
    "block_size_48": Case([(1, 49), (20, 100)], block_size=48),
    "block_size_2048": Case([(1, 40)], block_size=2048, head_size=128),
    "head_size_96": Case([(1, 16), (17, 40)], heads=(2, 1), head_size=96),
    "head_size_512_decode": Case([(1, 70), (3, 33)], heads=(2, 2), head_size=512),
    "paired_cache": Case([(1, 16), (9, 40)], cache="paired"),
    "packed_cache_and_fused_qkv": Case([(1, 50), (9, 40)], cache="packed", fused_qkv=True),
    "hnd_cache_decode": Case([(1, 50), (4, 90)], heads=(4, 4), cache="hnd"),
    "window_edge": Case([(16, 144), (2, 33)], window=64),
    "window_of_one": Case([(5, 20)], window=1),
    "softcap_with_huge_scores": Case([(3, 20)], softcap=50.0, q_gain=2000.0),
    "alibi_decode": Case([(1, 17), (1, 90)], alibi=True, block_size=32),
    "sinks": Case([(12, 30), (1, 60)], sinks=True),
    "not_causal": Case([(20, 50)], causal=False),
    "irregular_decode": Case(
        [(1, 300), (3, 17), (2, 2), (4, 129)], heads=(4, 4), head_size=128, dtype=torch.bfloat16
    ),
    "offsets_past_32_bits": Case([(2, 32)], heads=(8, 8), head_size=128, first_page=131072),
}

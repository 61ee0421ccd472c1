"""Training calls, and their gradients by PyTorch's autograd on the naive formula."""

import random
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from memhammer import kernels

SINK_TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2}  # for each row that adds to it


def soft_score(score, head, query, key):
    return (
        torch.where(query > key, score.tanh() * 2, score * 0.7) - (query - key).abs() * 0.02 * head
    )


def stripes(head, query, key):
    return ((query // 24 == key // 24) | (key % 7 == head)) & (query % 13 != 5)


def kept_by_dropout(seed, p, head, token, key):
    """The hash of programs/dropout.py, in NumPy."""

    def mixed(x, multiplier):
        return (x ^ (x >> 16)) * np.uint32(multiplier)

    first, second = seed.cpu().numpy().astype(np.uint32)
    head, token, key = (x.cpu().numpy().astype(np.uint32) for x in (head, token, key))
    low = first + token * np.uint32(0xBB67AE85) + key * np.uint32(0x6A09E667)
    high = second + token * np.uint32(0x3C6EF373) + head * np.uint32(0xA54FF53B)
    bits = mixed(mixed(mixed(low, 0x510E527F) + high, 0x9B05688D), 0x5BE0CD19)
    return torch.from_numpy(bits >= float(np.float32(p)) * 2.0**32)


@dataclass(frozen=True)
class Training:
    lengths: Any = ((37, 50),)  # (queries, keys) of each sequence; all alike unless packed
    packed: bool = False
    heads: int = 2
    kv_heads: int = 1
    size: int = 32
    value_size: int = 0  # 0: the same
    dtype: torch.dtype = torch.float16
    layout: str = "heads outside"  # or "heads inside", "any"
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    mask: str = ""  # or "boolean", "additive"
    score_mod: Any = None
    mask_mod: Any = None
    dropout: float = 0.0
    lse: bool = False

    def inputs(self, seed=0, device="cpu"):
        """The tensors that get gradients, the mask, and the gradients of the output and its lse."""
        rng = torch.Generator().manual_seed(seed)
        queries, keys = zip(*self.lengths, strict=True)

        def normal(counts, heads, size):
            shape = (sum(counts), heads) if self.packed else (len(counts), heads, counts[0])
            x = torch.randn(*shape, size, 1 + (self.layout == "any"), generator=rng)
            x = x.to(device, self.dtype)[..., 0]
            if self.layout == "heads inside":
                return x.transpose(-2, -3).contiguous().transpose(-2, -3)
            return x

        value_size = self.value_size or self.size
        learned = [normal(queries, self.heads, self.size), normal(keys, self.kv_heads, self.size)]
        learned += [normal(keys, self.kv_heads, value_size)]
        learned += [torch.randn(self.heads, generator=rng).to(device)] * self.sinks
        mask = None
        if self.mask:
            noise = torch.randn(len(queries), 1, queries[0], keys[0], generator=rng).to(device)
            mask = noise > -0.5
            mask[:, :, 1::9] = mask[0, :, :, keys[0] // 2 :] = False
            if self.mask == "additive":
                mask = noise.masked_fill(~mask, -torch.inf).to(self.dtype)
        incoming = [normal(queries, self.heads, value_size)]
        incoming += [normal(queries, self.heads, 1)[..., 0].float()] * self.lse
        return learned, mask, incoming

    def ours(self, learned, mask):
        names = ("window", "softcap", "score_mod", "mask_mod")
        options = {name: getattr(self, name) for name in names}
        options.update(is_causal=self.causal, dropout_p=self.dropout, return_lse=self.lse)
        options.update(sinks=learned[3] if self.sinks else None)
        if self.packed:
            starts = torch.tensor([(0, 0), *self.lengths], device=learned[0].device).cumsum(0)
            results = kernels.packed_attention(*learned[:3], *starts.T, **options)
        else:
            results = kernels.attention(*learned[:3], mask, **options)
        return list(results) if self.lse else [results]

    def naive(self, learned, mask):
        """Both products are in the tensors' type and the softmax in at least float32, as in the
        eager attention of Transformers."""
        q, k, v, *sinks = learned
        seed = None
        if self.dropout:
            seed = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=q.device)
        if self.packed:
            queries, keys = zip(*self.lengths, strict=True)
            pieces = zip((q, k, v), (queries, keys, keys), strict=True)
            q, k, v = (x.transpose(0, 1).split(counts, 1) for x, counts in pieces)
        results = [
            self._one(s, q[s], k[s], v[s], sinks, None if mask is None else mask[s], seed)
            for s in range(len(self.lengths))
        ]
        parts = list(zip(*results, strict=True))[: 1 + self.lse]
        return [torch.cat(x, 1).transpose(0, 1) if self.packed else torch.stack(x) for x in parts]

    def _one(self, sequence, q, k, v, sinks, mask, seed):
        k, v = (x.repeat_interleave(self.heads // self.kv_heads, 0) for x in (k, v))
        score = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * self.size**-0.5
        ranges = (torch.arange(n, device=q.device) for n in score.shape)
        head, token, key = torch.meshgrid(*ranges, indexing="ij")
        query = token + (k.shape[1] - q.shape[1]) * self.packed
        seen = (key <= query) | (not self.causal)
        if self.softcap:
            score = self.softcap * (score / self.softcap).tanh()
        if self.window:
            seen &= (query - key).abs() < self.window
        if self.mask == "boolean":
            seen &= mask
        if self.mask == "additive":
            score = score + mask
        if self.score_mod:
            score = self.score_mod(score, head, query, key)
        if self.mask_mod:
            seen &= self.mask_mod(head, query, key)
        # One more column holds the sink, and keeps a row without keys from being NaN.
        last = sinks[0].to(score.dtype) if sinks else score.new_full((self.heads,), -1e30)
        last = last[:, None, None].expand(-1, score.shape[1], 1)
        score = torch.cat([score.masked_fill(~seen, -torch.inf), last], 2)
        weights = score.softmax(2)[..., :-1]
        if self.dropout:
            kept = kept_by_dropout(seed, self.dropout, sequence * self.heads + head, token, key)
            weights = weights * kept.to(q.device) / (1 - self.dropout)
        return weights.to(q.dtype) @ v, score.logsumexp(2)

    def _as_sdpa(self, learned, mask):
        return [sdpa(*learned, mask, is_causal=self.causal, enable_gqa=True)]

    def errors(self, seed=0, device="cpu", ours=None):
        """For the output and each gradient: our error, and that of PyTorch's 16-bit attention.

        That is SDPA where it has the options, and else the naive formula.
        """
        learned, mask, incoming = self.inputs(seed, device)

        def run(attend, dtype=None):
            leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in learned]
            torch.manual_seed(seed)
            results = attend(leaves, mask)
            given = [x.to(y.dtype) for x, y in zip(incoming, results, strict=True)]
            return [results[0].detach(), *torch.autograd.grad(results, leaves, given)]

        more = (self.packed, self.window, self.softcap, self.sinks, self.score_mod, self.mask_mod)
        is_plain = not any((*more, self.dropout, self.lse, self.mask and self.causal))
        exact = run(self.naive, torch.float64)
        contenders = run(ours or self.ours), run(self._as_sdpa if is_plain else self.naive)
        return {
            name: [float((x - want).norm()) for x in got]
            for name, want, *got in zip(
                ("out", "q", "k", "v", "sinks"), exact, *contenders, strict=False
            )
        }

    def check(self, seed=0, device="cpu", ours=None):
        errors = self.errors(seed, device, ours)
        # The sinks' gradient is a number for each head, too few for a ratio of errors.
        assert errors.pop("sinks", [0])[0] <= SINK_TOLERANCE[self.dtype] * self._rows**0.5, self
        assert all(own <= 2 * peer for own, peer in errors.values()), (errors, self)

    @property
    def _rows(self):
        return self.heads * sum(queries for queries, _ in self.lengths)


def random_training(seed, longest=70, sizes=(8, 24, 40, 64, 80, 96, 128, 160, 256)):
    rng = random.Random(seed)
    kv_heads, packed = rng.randint(1, 2), rng.random() < 0.25
    lengths = [(rng.randint(2, longest), rng.randint(2, longest))] * rng.randint(1, 2)
    if packed:
        lengths += [
            (rng.choice([0, 1, 9]), rng.choice([0, 1, 30])),
            (n := rng.randint(1, longest), n),
        ]
    case = Training(
        lengths=tuple(lengths),
        packed=packed,
        heads=kv_heads * rng.choice([1, 2, 3, 4]),
        kv_heads=kv_heads,
        size=rng.choice(sizes),
        dtype=rng.choice([torch.float16, torch.bfloat16]),
        layout=rng.choice(["heads outside", "heads inside", "any"]),
        causal=rng.random() < 0.5,
    )
    options = {
        "value_size": rng.choice(sizes),
        "window": rng.randint(2, longest),
        "softcap": rng.choice([2.0, 30.0, 1000.0]),
        "sinks": True,
        "mask": "" if packed else rng.choice(["boolean", "additive"]),
        "score_mod": soft_score,
        "mask_mod": stripes,
        "dropout": rng.choice([0.1, 0.5]),
        "lse": True,
    }
    return replace(case, **{name: x for name, x in options.items() if rng.random() < 0.25})

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import memhammer as mh
from memhammer import kernels

PAGE, HEADS, SIZE = 16, 2, 32
# For each sequence: its queries, and its keys on each rank. The new tokens lie on the last rank,
# on both, or on the first; one sequence has no queries, and one no keys.
RAGGED = [(3, (20, 9)), (12, (18, 5)), (4, (7, 0)), (0, (3, 3)), (5, (0, 5)), (2, (0, 0))]
DECODE = [(1, (20, 9)), (1, (0, 4)), (1, (6, 0))]
CASES = [
    (RAGGED, {}),
    (RAGGED, {"causal": False}),
    (DECODE, {"max_seqlen_q": 1, "sinks": torch.tensor([0.5, 2.0])}),
]


def reference(q, k, v, causal=True, sinks=None, max_seqlen_q=None):
    scores = torch.einsum("qhd,kd->qhk", q.double(), k[:, 0].double()) * SIZE**-0.5
    ahead = torch.arange(len(k)) > torch.arange(len(k) - len(q), len(k))[:, None, None]
    scores = scores.masked_fill(ahead & causal, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double())
    return (scores - lse[..., None]).exp() @ v[:, 0].double(), lse


def check(rank, batch, options):
    torch.manual_seed(0)
    queries = [torch.randn(count, HEADS, SIZE).half() for count, _ in batch]
    whole = [torch.randn(2, sum(shares), 1, SIZE).half() for _, shares in batch]
    cache = torch.full((2, len(batch), 2 * PAGE, 1, SIZE), torch.nan).half()
    for number, (_, shares) in enumerate(batch):
        cache[:, number, : shares[rank]] = whole[number].split(shares, dim=1)[rank]
    out, lse = kernels.sharded_attention(
        torch.cat(queries),
        *cache.view(2, -1, PAGE, 1, SIZE),
        torch.tensor([0, *map(len, queries)]).cumsum(0).int(),
        torch.tensor([shares[rank] for _, shares in batch]).int(),
        torch.arange(2 * len(batch)).view(-1, 2).int(),
        return_lse=True,
        **options,
    )
    parts = [reference(q, *kv, **options) for q, kv in zip(queries, whole, strict=True)]
    outs, lses = zip(*parts, strict=True)
    torch.testing.assert_close(out.double(), torch.cat(outs), atol=3e-3, rtol=0)
    torch.testing.assert_close(lse.double(), torch.cat(lses), atol=1e-3, rtol=0)


def test_two_ranks_agree_with_attention_over_all_keys(tmp_path):
    root = Path(__file__).parents[3]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(root)}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"], env=env)
        for rank in range(2)
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]


def test_without_a_process_group_it_says_so():
    with pytest.raises(ValueError, match="init_process_group"):
        kernels.sharded_attention(*[torch.zeros(1)] * 6)


if __name__ == "__main__":
    own_rank, patience = int(sys.argv[1]), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", patience, 2, own_rank)
    with mh.simulate("gfx1151"):
        for case in CASES:
            check(own_rank, *case)
        with pytest.raises(TypeError, match="'causal' must be True or False"):
            check(own_rank, DECODE, {"causal": "no"})
    dist.destroy_process_group()

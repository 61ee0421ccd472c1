"""A custom score: change what attention does, without writing a kernel.

`score_mod` and `mask_mod` are small Python functions. They are called once, on stand-ins, and
what they compute is compiled into the kernel. So use `&`, `|` and `torch.where`, not `and` or `if`.
"""

import torch

import memhammer as mh
from memhammer import kernels

TOKENS, HEADS, SIZE, PAGE = 32, 2, 64, 16
torch.manual_seed(0)

# The functions may read tensors. New values in these compile nothing.
by_distance = torch.randn(HEADS, 8)
document = torch.tensor([0] * 20 + [1] * 12)


def learned_bias(score, head, query, key):
    return score + by_distance[head, torch.clamp(query - key, 0, 7)]


def recent_or_first(head, query, key):
    """The last six keys of the query's own document, and the first two keys of all."""
    return ((document[query] == document[key]) & (query - key < 6)) | (key < 2)


q = torch.randn(TOKENS, HEADS, SIZE).half()
k, v = torch.randn(2, TOKENS // PAGE, PAGE, HEADS, SIZE).half()
with mh.simulate("gfx942"):
    out = kernels.paged_attention(
        q,
        k,
        v,
        cu_seqlens_q=torch.tensor([0, TOKENS]).int(),  # one sequence,
        seqused_k=torch.tensor([TOKENS]).int(),
        block_table=torch.tensor([[0, 1]]).int(),  # in pages 0 and 1
        score_mod=learned_bias,
        mask_mod=recent_or_first,  # on top of the causal mask
    )

# The same functions run on whole tensors, which gives a reference, and a picture.
head, query, key = torch.meshgrid(*map(torch.arange, (HEADS, TOKENS, TOKENS)), indexing="ij")
seen = recent_or_first(head, query, key) & (key <= query)
scores = torch.einsum("ihd,jhd->hij", q.float(), k.flatten(0, 1).float()) * SIZE**-0.5
weights = learned_bias(scores, head, query, key).masked_fill(~seen, -torch.inf).softmax(-1)
expected = torch.einsum("hij,jhd->ihd", weights, v.flatten(0, 1).float())
torch.testing.assert_close(out.float(), expected, atol=3e-3, rtol=0)

print("The keys (across) that each query (down) sees:")
for row in seen[0]:
    print(" ".join("#" if visible else "." for visible in row))
print("The kernel matches PyTorch.")

"""The calls that `dense_conv.bundle` was built for."""

import torch

from memhammer import kernels


def make_calls(checked):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).half()

    def check(result, expected):
        if checked:
            torch.testing.assert_close(result.float(), expected.float(), atol=0.03, rtol=0)

    x, weight, bias = random(1, 8, 6, 6), random(8, 8, 3, 3) / 4, random(8)
    expected = torch.conv2d(x.float(), weight.float(), bias.float(), padding=1).relu()
    check(kernels.conv2d(x, weight, bias, padding=1, epilogue="relu"), expected)
    k, v = random(2, 1, 2, 40, 32)
    for queries in (1, 12):
        q = random(1, 2, queries, 32)
        scores = (q.float() @ k.float().mT * 32**-0.5 / 5).tanh() * 5
        scores = scores.masked_fill(torch.arange(40) % 3 == 1, -torch.inf)
        result, lse = kernels.attention(
            q, k, v, softcap=5.0, mask_mod=lambda head, query, key: key % 3 != 1, return_lse=True
        )
        check(result, scores.softmax(-1) @ v.float())
        check(lse, scores.logsumexp(-1))


if __name__ == "__main__":
    make_calls(checked=False)

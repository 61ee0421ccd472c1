"""The calls that `paged_gemm_permute.bundle` was built for."""

import torch

from memhammer import kernels


def make_calls(checked):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).half()

    def check(result, expected):
        if checked:
            torch.testing.assert_close(result.float(), expected.float(), atol=0.02, rtol=0)

    k, v = random(2, 17, 16, 1, 32)
    for queries in (1, 9):
        q = random(queries, 2, 32)
        batch = (torch.tensor(x).int() for x in ([0, queries], [270], [range(17)]))
        dense = (x.float().transpose(0, 1) for x in (q, *(c.flatten(0, 1)[:270] for c in (k, v))))
        seen = torch.ones(queries, 270).bool().tril(270 - queries)
        expected = torch.nn.functional.scaled_dot_product_attention(*dense, seen, enable_gqa=True)
        check(kernels.paged_attention(q, k, v, *batch), expected.transpose(0, 1))
    a, b = random(24, 32), random(32, 40)
    check(kernels.gemm(a, b), a.float() @ b.float())
    check(kernels.permute(b, (1, 0)), b.T)
    outs, lses = random(2, 3, 8), random(2, 3).float()
    check(kernels.merge_attention(outs, lses)[0], (lses.softmax(0)[..., None] * outs).sum(0))


if __name__ == "__main__":
    make_calls(checked=False)

"""No gradient is wrong or dropped in silence."""

import pytest
import torch
from torch.nn import functional

import memhammer as mh
from memhammer import kernels
from tests.runtime.programs import scale


@pytest.fixture(autouse=True)
def simulated():
    torch.manual_seed(0)
    with mh.simulate("gfx942"):
        yield


def ones(*shape, **options):
    return torch.ones(shape or (8, 8), **options)


@pytest.mark.parametrize(
    "write",
    [
        lambda out: kernels.gemm(ones(), ones(8, 64), out=out),
        lambda out: kernels.gemm(ones(), ones(8, 64), out=mh.as_view(out)),
        lambda out: kernels.permute(ones(8, 64), (0, 1), out=out),
        lambda out: scale()(ones(2, 64), 2.0, out[:2], 2),
    ],
)
def test_overwriting_a_tensor_that_backward_needs_is_noticed(write):
    saved = ones(8, 64)
    loss = (ones(8, 64, requires_grad=True) * saved).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("epilogue", [None, "gelu"])
@pytest.mark.parametrize("own_output", [False, True])
def test_gemm_has_pytorchs_gradients(epilogue, own_output):
    a, b, bias = leaves = [torch.randn(s, requires_grad=True) for s in ((2, 8, 8), (8, 8), (8,))]
    weights, finish = torch.randn(2, 8, 8), getattr(functional, epilogue or "", torch.clone)
    expected = torch.autograd.grad(a + finish(a @ b + bias), leaves, weights)
    out = (a * 2).repeat(2, 1, 1)[:2] if own_output else None  # in a graph, and a view
    result = kernels.gemm(a, b, bias=bias, epilogue=epilogue, out=out).add_(a)
    torch.testing.assert_close(torch.autograd.grad(result, leaves, weights), expected)


def test_permute_has_pytorchs_gradient():
    x, weights = torch.randn(2, 3, 4, requires_grad=True), torch.randn(4, 2, 3)
    kernels.permute(x, (-1, 0, 1)).backward(weights)
    assert torch.equal(x.grad, weights.permute(1, 2, 0))


def test_an_epilogue_may_be_constant():
    assert (kernels.gemm(ones(), ones(), epilogue=lambda total: total * 0.0 + 1.0) == 1).all()


def scaled(x, out):
    scale()(x, 2.0, out, 8)
    return out


@pytest.mark.parametrize(
    "run",
    [
        lambda x: scaled(x, ones(8, 64)),
        lambda x: scaled(ones(8, 64), x * 2),
        lambda x: scaled(x, ones(16, 64)[:8])._base[:8],
        lambda x: kernels.gemm(ones(), mh.as_view(x)),
        lambda x: kernels.gemm(ones(), x, out=mh.as_view(ones(8, 64))).tensor(),
        lambda x: kernels.conv2d(x[None, :, None], ones(8, 8, 1, 1))[0, :, 0],
        lambda x: kernels.merge_attention([x], [ones(8)])[0],
    ],
)
def test_all_else_raises_when_backward_reaches_it(run):
    x = ones(8, 64, requires_grad=True)
    loss = (x + run(x)).sum()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        loss.backward()


def test_a_parameter_may_be_written_and_stays_a_leaf():
    parameter = scaled(ones(8, 64), ones(8, 64, requires_grad=True))
    (parameter * parameter).sum().backward()
    assert (parameter.grad == 4).all()


def test_a_compiled_function_raises_only_when_backward_runs():
    x = ones(8, 64, requires_grad=True)
    merge = torch.compile(
        lambda x: x + kernels.merge_attention([x], [ones(8)])[0],
        fullgraph=True,
        backend="aot_eager",
    )
    result = merge(x)
    assert (result == 2).all()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        result.sum().backward()

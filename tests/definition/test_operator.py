import pytest
import torch

import memhammer as mh
from memhammer import kernels

NO_BACKWARD = (", backward=lambda gradient, x: scale(gradient)", "")


@pytest.fixture(autouse=True)
def simulated():
    with mh.simulate("gfx942"):
        yield


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def test_it_passes_opcheck_and_compiles_whole_with_its_gradient(author):
    scale, x = author().scale, torch.randn(70, requires_grad=True)
    assert set(torch.library.opcheck(torch.ops.mine.scale, (x,)).values()) == {"SUCCESS"}

    def model(x):
        return scale(x + 1) + x

    for run in (model, compiled(model, fullgraph=True, dynamic=True)):
        torch.testing.assert_close(run(x), 3 * x + 2)
        assert (torch.autograd.grad(run(x).sum(), x)[0] == 3).all()


def test_without_a_backward_function_only_backward_raises(author):
    scale, x = author(NO_BACKWARD).scale, torch.randn(70, requires_grad=True)
    for run in (scale, compiled(lambda x: scale(x) + 0, fullgraph=True)):
        result = run(x)
        assert torch.equal(result, 2 * x)
        with pytest.raises(NotImplementedError, match="'scale' has no backward pass"):
            result.sum().backward()


@pytest.mark.parametrize("name", [None, "mine::both"])
def test_backward_may_take_several_gradients_and_the_results(author, name):
    scale = author().scale

    def backward(gradients, x, *, result):
        assert torch.equal(result[1], 4 * x)
        return 2 * gradients[0] + 4 * gradients[1]

    @mh.operator(name, backward=backward)
    def both(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return scale(x), scale(scale(x))

    x = torch.randn(70, requires_grad=True)
    sum((torch.ops.mine.both if name else both)(x)).sum().backward()
    assert (x.grad == 6).all()


def test_what_has_no_name_runs_outside_a_compiled_graph(author):
    module, x = author(), torch.ones(8, 8, requires_grad=True)

    def model(x):
        row = torch.empty(8)
        module.program("gfx942", "float32")(x[0].detach(), row)
        return kernels.gemm(x + 1, x.detach()) * row

    compiled(model)(x).sum().backward()
    assert (x.grad == 16).all()

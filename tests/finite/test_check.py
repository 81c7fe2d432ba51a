import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchdebug.training.finite.check import FiniteCheck

NAN, INF = float("nan"), float("inf")


def with_gradient(gradient):
    parameter = nn.Parameter(torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device))
    parameter.grad = gradient
    return parameter


@pytest.mark.parametrize(("value", "word"), [(NAN, "NaN"), (-INF, "infinite")])
def test_one_bad_loss_among_those_of_a_step_stops_it(value, word):
    check = FiniteCheck()
    for loss in (1.0, value, 2.0):
        check.add_losses([torch.tensor(loss)])
    with pytest.raises(FloatingPointError, match=f"the loss is {word}; stopped before the update"):
        check.check()
    check.check()


def test_the_parameters_at_fault_are_named():
    check = FiniteCheck()
    check.add_losses([torch.tensor(1.0)])
    gradients = {"a": torch.ones(2), "b": torch.tensor([1, NAN]), "c": torch.tensor([INF]).to_sparse()}
    with pytest.raises(FloatingPointError, match="of b and c are NaN or infinite, though the loss is finite"):
        check.check((name, with_gradient(gradient)) for name, gradient in gradients.items())


def test_large_empty_and_missing_gradients_pass_and_no_graph_is_kept():
    check = FiniteCheck()
    loss = torch.ones(2, requires_grad=True).sum()
    check.add_losses([loss, torch.tensor(NAN)])
    check.forget_losses()
    check.add_losses([loss])
    reference = weakref.ref(loss)
    del loss
    assert reference() is None
    gradients = [torch.full((9,), 6e4).half(), torch.full((9,), 3e38), torch.ones(0), torch.ones(2) * 1j]
    check.check(
        [("unused", nn.Parameter(torch.ones(1))), *((str(each), with_gradient(each)) for each in gradients)]
    )


def test_a_step_reads_one_number_from_the_device():
    reads = []

    class CountsReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            reads.extend([func] * (func is torch.ops.aten._local_scalar_dense.default))
            return func(*args, **kwargs or {})

    check = FiniteCheck()
    parameters = [(str(index), with_gradient(torch.ones(3))) for index in range(20)]
    with CountsReads():
        check.add_losses([torch.ones(())])
        check.add_losses([torch.ones(())])
        check.check(parameters)
    assert len(reads) == 1

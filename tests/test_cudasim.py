import pytest
import torch

from torchdebug._util.oom import is_sticky, out_of_memory
from torchdebug._util.sizes import GIB


@pytest.mark.cuda
def test_the_real_allocator_runs_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")
    assert out_of_memory(caught.value).wanted == 3 * GIB


@pytest.mark.cuda(simulated=True)
def test_a_device_side_assert_is_sticky(simulator):
    values = torch.ones(4, device="cuda")
    simulator.cudasim_inject_assert(0)
    with pytest.raises(RuntimeError) as caught:
        values.cpu()
    assert is_sticky(caught.value)
    assert out_of_memory(caught.value) is None

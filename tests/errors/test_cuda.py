"""Diagnoses that need a device."""

import pytest
import torch
from torch import nn

from tests.errors.test_explain import error_of
from torchdebug import explain
from torchdebug._util.oom import OutOfMemory, is_sticky, out_of_memory
from torchdebug._util.sizes import GIB, MIB
from torchdebug.errors.module_stack import failing_module


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def causes(function, *args):
    return "\n".join(explain(error_of(function, *args)).causes)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.zeros(8, 4)

    def forward(self, x):
        return x + self.table[: len(x)]


class Noise(nn.Module):
    def forward(self, x):
        noise = torch.randn(x.shape)
        return x + noise


@pytest.mark.cuda
def test_the_side_on_the_wrong_device_is_named():
    batch = torch.ones(2, 4)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
    assert causes(model, batch) == (
        "function.0 has its weights on cuda:0, but its `input` is on cpu.\n"
        "Move the `input` with `.to('cuda:0')`."
    )
    model[2] = nn.Linear(4, 4)
    assert "The layer is the odd one: the rest of the model is on cuda:0" in causes(model, batch.cuda())
    assert "Move the model with `.to('cuda:0')`" in causes(model.cpu(), batch.cuda())
    model = nn.Sequential(nn.Linear(4, 4), Positions()).cuda()
    assert "1.table is a plain attribute, not a registered buffer" in causes(model, batch.cuda())
    assert "`noise = torch.randn(x.shape)`" in causes(Noise(), batch.cuda())
    labels = torch.zeros(2, dtype=torch.long)
    assert "`target` is on cpu, but `input` is on cuda:0" in causes(
        nn.CrossEntropyLoss(), batch.cuda(), labels
    )
    assert "is on cpu" in causes(nn.Conv1d(2, 2, 1).cuda(), batch)


@pytest.mark.cuda(simulated=True)
def test_a_full_device_names_the_largest_tensors():
    def fill():
        cache = {"keys": block(GIB), "values": block(900 * MIB)}
        return cache, block(512 * MIB)

    error = error_of(fill)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert explain(error).causes[:3] == (
        "Out of memory, asking for 512 MiB.",
        "Largest tensors in reach: cache['keys'] (uint8[1073741824] cuda:0, 1.00 GiB) "
        "and cache['values'] (uint8[943718400] cuda:0, 900 MiB).",
        "Tensors hold 1.88 GiB of the device's 2.00 GiB.",
    )
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


@pytest.mark.cuda(simulated=True)
def test_fragmentation_suggests_the_allocator_setting(notebook):
    cell = notebook.attempt(
        """
        import torch
        def block(mib): return torch.empty(mib * 2**20, dtype=torch.uint8, device="cuda")
        block(1900);
        kept = [block(100) for _ in range(19)][::2]
        block(400)
        """
    )
    assert "Memory is fragmented: 900 MiB is reserved but unused" in cell.text
    assert "`%memory --allocator expandable_segments:True`" in cell.text
    assert "It is not retried, because the cell is not under %%train_step." in cell.text


@pytest.mark.cuda(simulated=True)
def test_another_process_is_blamed(simulator):
    simulator.cudasim_set_foreign_mib(0, 1536)
    assert "1.50 GiB of the device's 2.00 GiB is held outside PyTorch's allocator" in causes(block, GIB)


@pytest.mark.cuda(simulated=True)
def test_out_of_memory_in_backward_and_in_the_update():
    model = nn.Sequential(nn.Linear(8, 12_000), nn.Linear(12_000, 12_000), nn.Linear(12_000, 1)).cuda()
    loss = model(torch.ones(1, 8, device="cuda")).sum()
    ballast = block(1100 * MIB)
    error = error_of(lambda net: loss.backward(), model)
    assert failing_module(error) == "1"
    assert explain(error).causes[0].startswith("Out of memory in backward, near net.1, asking for 5")
    del ballast, error
    model(torch.ones(1, 8, device="cuda")).sum().backward()
    optimizer = torch.optim.RMSprop(model.parameters())
    assert "RMSprop.step stopped part way, so the update may be half applied" in causes(optimizer.step)


@pytest.mark.cuda(simulated=True)
def test_after_a_sticky_error_no_device_data_is_touched(simulator):
    model, ids = nn.Sequential(nn.Embedding(4, 4)).cuda(), torch.zeros(3, dtype=torch.long, device="cuda")
    simulator.cudasim_inject_assert(0)
    error = error_of(lambda: model(ids).cpu())
    simulator.cudasim_clear_error()  # So that a read would succeed, and show.
    text = str(explain(error))
    assert "unreliable" in text
    assert "restart" in text
    assert "ids: int64[3] cuda:0\n" in text


@pytest.mark.cuda(simulated=True)
def test_after_an_assert_a_librarys_own_words_are_not_taken_for_memory(simulator):
    block(MIB)
    no_handle = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    assert out_of_memory(no_handle) and not is_sticky(no_handle)
    simulator.cudasim_inject_assert(0)
    assert out_of_memory(no_handle) is None and is_sticky(no_handle)
    assert not is_sticky(RuntimeError("a mistake of the user's"))
    text = "\n".join(explain(no_handle).causes)
    assert "still reports: CUDA error: device-side assert triggered." in text
    assert "restart" in text and "out of range" in text


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Triton Error [CUDA]: out of memory", OutOfMemory(None, certain=True)),
        ("Invalid buffer size: 14.50 GB", OutOfMemory(14 * GIB + 512 * MIB, certain=True)),
        ("NCCL error\nLast error:\nCuda failure 2 'out of memory'", OutOfMemory(None, certain=True)),
        (
            "CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
            OutOfMemory(None, certain=False),
        ),
        ("Triton Error [CUDA]: an illegal memory access was encountered", None),
        ("CUDA error: uncorrectable ECC error encountered", None),
    ],
)
def test_the_wordings_of_other_libraries(message, expected):
    assert out_of_memory(RuntimeError(message)) == expected
    assert is_sticky(RuntimeError(message)) == (expected is None)


@pytest.mark.cuda
def test_a_move_that_was_thrown_away_and_state_that_was_left_behind():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    model.cuda()

    def forward(images):
        images.to("cuda")
        return model(images)

    assert causes(forward, torch.ones(2, 4)).endswith("Assign it: `images = images.to('cuda')`.")
    assert "state (`exp_avg`) is on cpu, but its parameters are on cuda:0" in causes(optimizer.step)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()


@pytest.mark.cuda
def test_a_metric_that_was_not_moved_is_traced_to_its_plain_dict():
    torchmetrics = pytest.importorskip("torchmetrics")

    class Scored(nn.Module):
        def __init__(self, container):
            super().__init__()
            self.scores = container({"error": torchmetrics.MeanAbsoluteError()})

        def forward(self, x):
            return self.scores["error"](x, x)

    batch = torch.ones(4, device="cuda")
    text = causes(Scored(dict).cuda(), batch)
    assert text.startswith("MeanAbsoluteError keeps its state on cpu, but its inputs are on cuda:0.")
    assert "scores is a plain dict" in text and "nn.ModuleDict" in text and "register_buffer" not in text
    assert Scored(nn.ModuleDict).cuda()(batch).is_cuda
    assert "Move the metric with `.to('cuda:0')`" in causes(torchmetrics.MeanAbsoluteError(), batch, batch)
    assert "Move the inputs" in causes(
        torchmetrics.MeanSquaredError(num_outputs=2).cuda(), *torch.ones(2, 3, 2)
    )
    assert "are on cpu and cuda:0" in causes(torchmetrics.MeanAbsoluteError().cuda(), batch, batch.cpu())

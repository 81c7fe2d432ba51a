import gc
import warnings
import weakref

import pytest
import safetensors.torch
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import torchdebug
from torchdebug._torch_private.sharing import strong
from torchdebug._util.sizes import GIB, MIB
from torchdebug.memory.census import live_storages
from torchdebug.memory.host import tightest_cgroup
from torchdebug.memory.meter import meter_for, meters


def test_the_cpu_counts_views_once_and_sees_gradients_and_saved_tensors():
    gc.collect()
    meter = meter_for("cpu")
    before = meter.read().allocated
    weight = torch.ones(MIB // 4, requires_grad=True)
    views = weight.split(1000)
    loss = weight.exp().exp().sum()
    assert meter.read().allocated - before == 3 * MIB + 4
    loss.backward()
    assert meter.read().allocated - before == 2 * MIB + 4
    assert meter.read().peak - before == 3 * MIB + 4
    meter.reset_peak()
    assert meter.read().peak - before == 2 * MIB + 4
    assert sum(storage is views[0].untyped_storage() for storage in live_storages()) == 1


def test_the_cpus_figures_fit_together():
    meter = meter_for("cpu")
    assert 0 < meter.resident_size() <= meter.capacity()
    assert 0 <= meter.other_processes() <= meter.capacity()


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": "1000", "memory.max": "5000"}, 1000),
        ("0::/not/mounted/here", {"memory.max": "5000"}, 5000),
        ("3:cpu:/\n2:memory:/a", {"memory/a/memory.limit_in_bytes": "700"}, 700),
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_the_tightest_control_group_is_the_limit(tmp_path, membership, files, limit):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    group = tightest_cgroup(tmp_path, tmp_path / "membership")
    assert (group and group[0]) == limit


def test_a_reset_collects_garbage():
    gc.collect()
    gc.disable()
    try:
        cycle = [torch.empty(8 * MIB, dtype=torch.uint8)]
        cycle.append(cycle)
        del cycle
        report = torchdebug.reset_caches()
    finally:
        gc.enable()
    cpu = report.devices[-1]
    assert cpu.before.allocated - cpu.after.allocated == 8 * MIB
    assert "cpu" in str(report)


@pytest.mark.cuda(simulated=True)
def test_each_gpu_has_its_own_meter_and_none_starts_a_context():
    meter = meter_for("cuda:1")
    meter.reset_peak()
    meter.release_cache()
    torchdebug.reset_caches()
    assert (meter.read().allocated, meter.other_processes(), meter.unreleasable()) == (0, 0, 0)
    assert not torch.cuda.is_initialized()

    kept = torch.empty(2 * MIB, dtype=torch.uint8, device="cuda:1")
    torch.empty(100 * MIB, dtype=torch.uint8, device="cuda:1")
    assert (meter.read().allocated, meter.read().peak, meter.capacity()) == (kept.nbytes, 102 * MIB, 2 * GIB)
    gpu, _ = torchdebug.reset_caches().devices
    assert (gpu.device, gpu.freed) == ("cuda:1", 100 * MIB)
    assert meter.unreleasable() == gpu.after.reserved - gpu.after.allocated == 18 * MIB
    assert [each.name for each in meters()] == ["cuda:1", "cpu"]


@pytest.mark.cuda(simulated=True)
def test_a_broken_device_is_reported_not_raised(simulator):
    torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    simulator.cudasim_inject_assert(0)
    assert "cuda:0 could not release its cache" in str(torchdebug.reset_caches())
    assert "cuda:0" in str(torchdebug.memory_report())


@pytest.mark.parametrize("name", ["memory_report", "reset_caches"])
def test_it_can_be_called_from_compiled_code(name):
    function = getattr(torchdebug, name)
    result, report = torch.compile(lambda x: (x + 1, function()), backend="eager")(torch.ones(2))
    assert result.tolist() == [2, 2] and "cpu" in str(report)


def test_weights_in_a_mapped_file_count_once(tmp_path):
    safetensors.torch.save_file({name: torch.ones(2**20) for name in "abcd"}, tmp_path / "weights")
    gc.collect()
    before = torchdebug.memory_report().devices[0].allocated
    weights = safetensors.torch.load_file(tmp_path / "weights")
    added = torchdebug.memory_report().devices[0].allocated - before
    assert added == sum(each.nbytes for each in weights.values())


def test_a_storage_that_torch_refers_to_weakly_is_left_alone_once_freed():
    tensor = torch.ones(2**20)
    ours, torchs = weakref.ref(tensor.untyped_storage()), StorageWeakRef(tensor.untyped_storage())
    del tensor
    with warnings.catch_warnings(action="error"):
        live_storages()
        assert strong(ours) is None and torchs.expired()

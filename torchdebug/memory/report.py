"""`memory_report`: what is allocated, and who holds it."""

import sys
import traceback
from collections.abc import Iterable

from torchdebug.memory.census import Deadline, enter, live_storages, runs_eagerly, undisturbed
from torchdebug.memory.holders import Attribution, HolderKey, Holding
from torchdebug.memory.meter import CachingMeter, CpuMeter, Meter, meters
from torchdebug.memory.scopes import RootSet, last_traceback, locals_of, scopes_of
from torchdebug.reports.memory import DeviceMemory, Holder, MemoryReport, Role

_SECONDS = 1.3


@runs_eagerly
def memory_report() -> MemoryReport:
    """Say what is allocated on the CPU and on each accelerator in use, and which variables hold it.

    It searches the caller's globals, the locals of the calling functions, IPython's output cache and the
    last traceback. It runs none of the user's code, allocates nothing on a device and starts no CUDA
    context. A search that would take more than about a second stops early, and the report says so.
    """
    caller = sys._getframe(2)  # Frame 1 is the decorator's.
    functions = locals_of(frame for frame, _ in traceback.walk_stack(caller))
    scopes = scopes_of(caller.f_globals)
    if (main := vars(sys.modules["__main__"])) is not caller.f_globals:
        scopes += scopes_of(main)
    return report_on([*scopes, *functions])


def report_on(scopes: Iterable[RootSet]) -> MemoryReport:
    deadline = Deadline(_SECONDS)
    with undisturbed():
        holders, on_cpu = _find_holders([*scopes, last_traceback()], deadline)
    devices = tuple(_describe(meter, holders.get(meter.name, []), on_cpu) for meter in meters())
    return MemoryReport(devices, deadline.was_hit)


def _find_holders(scopes: list[RootSet], deadline: Deadline) -> tuple[dict[str, list[Holder]], int]:
    """The holders on each device, and the bytes on the CPU, which has no allocator to ask."""
    attribution = Attribution(scopes, deadline)
    holders: dict[str, list[Holder]] = {}
    for (who, device), holding in attribution.holdings.items():
        holders.setdefault(device, []).append(_holder(who, holding))
    storages = attribution.storages
    for storage in live_storages(deadline, attribution.nodes):
        enter(storage, storages)
    return holders, sum(storage.nbytes() for (device, _), storage in storages.items() if device.type == "cpu")


def _holder(who: HolderKey, holding: Holding) -> Holder:
    # The holder's own attributes, such as a compiled model's `forward`, are not listed as sharing with it.
    others = [other for other in holding.sharers if not other.name.startswith(f"{who.name}.")]
    sharers = sorted(others, key=lambda other: (-holding.sharers[other], other))
    return Holder(
        name=str(who),
        sizes=tuple((role, holding.sizes[role]) for role in Role if holding.sizes[role]),
        storages=holding.storages,
        shared=holding.shared,
        shared_with=tuple(map(str, sharers)),
        behind_views=holding.behind_views,
    )


def _describe(meter: Meter, holders: list[Holder], on_cpu: int) -> DeviceMemory:
    if isinstance(meter, CpuMeter):  # Reading it would list every tensor a second time.
        allocated = on_cpu
        reserved = meter.resident_size()
    else:
        reading = meter.read()
        allocated = reading.allocated
        reserved = reading.reserved
    return DeviceMemory(
        device=meter.name,
        capacity=meter.capacity(),
        other_processes=meter.other_processes(),
        reserved=reserved,
        allocated=allocated,
        unreleasable=meter.unreleasable() if isinstance(meter, CachingMeter) else None,
        holders=tuple(sorted(holders, key=lambda holder: -holder.size)),
        rounding=meter.rounding() if isinstance(meter, CachingMeter) else 0,
    )

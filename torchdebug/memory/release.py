"""Letting go of references that are not the user's variables, and measuring what came back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchdebug._torch_private.cuda import release_workspaces
from torchdebug._util.sizes import MIB
from torchdebug.memory.census import Deadline
from torchdebug.memory.holders import Attribution
from torchdebug.memory.meter import meters
from torchdebug.memory.report import report_on
from torchdebug.memory.reset import reset_devices
from torchdebug.memory.scopes import Tier, scopes_of
from torchdebug.reports.memory import Release, Role

_MOST_NAMED = 3
_SECONDS = 5.0


def release(let_go: Callable[[], Sequence[str]], namespace: Mapping[str, Any]) -> Release:
    """Call `let_go`, which drops references and says what they were, then reset the caches."""
    released: list[str] = []

    def first() -> None:
        released.extend(let_go())
        release_workspaces()

    reset = reset_devices(meters(), first)
    # A model's own tensors are not for deleting, and the host's are beside the point where there is a GPU.
    devices = report_on(scopes_of(namespace)).devices
    holders = [
        (holder.name, size)
        for device in [each for each in devices if each.device != "cpu"] or devices
        for holder in device.holders
        if (size := sum(size for role, size in holder.sizes if role in (Role.GRAPHS, Role.OTHER)))
        >= max(MIB, device.allocated / 20)
    ][:_MOST_NAMED]
    return Release(tuple(released), reset.devices, tuple(holders))


def outputs_holding_tensors(namespace: Mapping[str, Any]) -> set[str]:
    """The entries of the output cache, as `Out[7]`, that keep memory which no variable keeps."""
    holdings = Attribution(scopes_of(namespace), Deadline(_SECONDS)).holdings
    return {
        each.variable
        for (who, _), holding in holdings.items()
        if who.tier is Tier.OUTPUT
        for each in (who, *holding.sharers)
    }

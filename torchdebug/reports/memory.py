"""What `%memory` reports: who holds each device's memory, and what a reset or a release gave back."""

from dataclasses import dataclass
from enum import StrEnum

from torchdebug._util.sizes import format_size
from torchdebug._util.text import counted, listed, printable
from torchdebug.reports.parts import Heading, Part, Report, Table, Text

_MOST_ROWS = 15


class Role(StrEnum):
    """What a storage is for. One that has several roles counts as the first."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    GRAPHS = "graphs"
    OTHER = "other tensors"


@dataclass(frozen=True)
class Holder:
    name: str
    """As the user would type it."""
    sizes: tuple[tuple[Role, int], ...]
    storages: int
    shared: int = 0
    shared_with: tuple[str, ...] = ()
    behind_views: int = 0

    @property
    def size(self) -> int:
        return sum(size for _, size in self.sizes)

    def remarks(self) -> str:
        what = {Role.GRAPHS: "tensors saved by its graph", Role.OTHER: "tensors"}
        if len(self.sizes) > 1:
            pieces = [", ".join(f"{what.get(role, role)} {format_size(size)}" for role, size in self.sizes)]
        elif (role := self.sizes[0][0]) is Role.OTHER:
            pieces = [counted(self.storages, "tensor")]
        else:
            pieces = [what.get(role, role)]
        if 4 * self.behind_views > self.size:
            pieces.append("a small view keeps its whole storage (.clone() it)")
        if self.shared_with:
            amount = "" if self.shared >= 0.995 * self.size else f"{format_size(self.shared)} "
            pieces.append(f"{amount}shared with {listed(self.shared_with, most=3)}")
        return "; ".join(pieces)


@dataclass(frozen=True)
class DeviceMemory:
    device: str
    capacity: int
    other_processes: int
    reserved: int
    allocated: int
    unreleasable: int | None
    """None where the allocator does not say."""
    holders: tuple[Holder, ...]
    """The largest first."""
    rounding: int = 0
    """What the allocator handed out beyond the sizes asked for."""

    @property
    def unattributed(self) -> int:
        """With the holders and the rounding, this adds up to `allocated`."""
        return max(0, self.allocated - self.rounding - sum(holder.size for holder in self.holders))

    def size_of(self, role: Role) -> int:
        return sum(size for holder in self.holders for kind, size in holder.sizes if kind is role)

    def parts(self) -> list[Part]:
        is_cpu = self.device == "cpu"
        figures = [
            f"capacity {format_size(self.capacity)}",
            f"other processes{'' if is_cpu else ' and contexts'} {format_size(self.other_processes)}",
            f"reserved{' (resident size)' * is_cpu} {format_size(self.reserved)}",
        ]
        stuck = "unknown" if self.unreleasable is None else format_size(self.unreleasable)
        figures.append(f"cache that a reset cannot return {stuck}")
        parts: list[Part] = [Heading(f"{self.device}: {format_size(self.allocated)} allocated")]
        parts.append(Text(", ".join(figures), "muted"))
        if self.allocated:
            split = [f"{role} {format_size(self.size_of(role))}" for role in Role]
            if rest := self.rounding + self.unattributed:
                split.append(f"the rest {format_size(rest)}")
            parts += [Text(", ".join(split)), Table(("holder", "size", "what"), self._rows(), ("size",))]
        return parts

    def _rows(self) -> list[list[Text]]:
        least = self.allocated / 10_000
        shown = [holder for holder in self.holders[:_MOST_ROWS] if holder.size >= least]
        rest = self.holders[len(shown) :]
        if len(rest) == 1:
            shown = list(self.holders)
            rest = ()
        where = "held inside a library" + ", or a workspace such as cuBLAS's" * (self.device != "cpu")
        remainder = [
            (counted(len(rest), "smaller holder"), sum(holder.size for holder in rest), ""),
            ("allocator rounding", self.rounding, ""),
            ("not attributed", self.unattributed, where),
        ]
        return [
            [Text(holder.name), Text(format_size(holder.size)), Text(holder.remarks())] for holder in shown
        ] + [
            [Text(cell, "muted") for cell in (name, format_size(size), remark)]
            for name, size, remark in remainder
            if size
        ]


@dataclass(frozen=True)
class MemoryReport(Report):
    devices: tuple[DeviceMemory, ...]
    stopped_early: bool = False

    def parts(self) -> list[Part]:
        parts = [part for device in self.devices for part in device.parts()]
        if self.stopped_early:
            warning = (
                "The search stopped early to answer in time: holders may be missing, and sizes too small."
            )
            parts.append(Text(warning, "warning"))
        return parts


@dataclass(frozen=True)
class Reading:
    allocated: int
    """Bytes in live tensors."""
    reserved: int
    """Bytes taken from the device, cache included. On the CPU, the resident size of the process."""
    peak: int
    """The most that was allocated since the peak was last reset."""


@dataclass(frozen=True)
class DeviceReset:
    device: str
    before: Reading
    after: Reading
    problem: str = ""
    """Why the device could not release its cache."""

    @property
    def freed(self) -> int:
        """The bytes that went back to the device or the operating system."""
        return max(0, self.before.reserved - self.after.reserved)


@dataclass(frozen=True)
class ResetReport(Report):
    devices: tuple[DeviceReset, ...]

    def parts(self) -> list[Part]:
        columns = ("device", "allocated before", "after", "reserved before", "after", "freed")
        rows = [[reset.device, *map(format_size, _figures(reset))] for reset in self.devices]
        problems = [
            Text(f"{reset.device} could not release its cache: {reset.problem}", "warning")
            for reset in self.devices
            if reset.problem
        ]
        return [Table(columns, rows, right_aligned=columns[1:]), *problems]


def _figures(reset: DeviceReset) -> tuple[int, ...]:
    before = reset.before
    after = reset.after
    return before.allocated, after.allocated, before.reserved, after.reserved, reset.freed


@dataclass(frozen=True)
class Release(Report):
    released: tuple[str, ...]
    devices: tuple[DeviceReset, ...]
    still_held: tuple[tuple[str, int], ...]
    """The largest holders that were left alone, and their sizes."""

    def parts(self) -> list[Part]:
        return [Text(str(self))]

    def __str__(self) -> str:
        """One line."""
        freed = {reset.device: reset.before.allocated - reset.after.allocated for reset in self.devices}
        least = max(0, *freed.values()) / 1000
        gains = [f"{format_size(size)} came back on {name}" for name, size in freed.items() if size > least]
        if self.released:
            line = f"Released {listed(self.released)}: {', '.join(gains) or '0 B came back'}."
        else:
            line = f"No traceback or cached output held any tensor{''.join(f'; {gain}' for gain in gains)}."
        if self.still_held:
            names = [f"{name} ({format_size(size)})" for name, size in self.still_held]
            line += f" Still held by {listed(names)}; del what you no longer need."
        return printable(line)


@dataclass(frozen=True)
class AllocatorChange(Report):
    changed: str
    kept: str
    at_run_time: bool
    """Whether torch's setter was used, rather than the environment alone."""

    def parts(self) -> list[Part]:
        if self.at_run_time:
            what = (
                f"Set {self.changed} with torch's run-time setter. It applies to new allocations from now on."
            )
        else:
            what = (
                f"Set {self.changed} in the environment (PYTORCH_CUDA_ALLOC_CONF). "
                "It takes effect when torch is imported."
            )
        return [Text(what + f" Kept {self.kept}." * bool(self.kept))]

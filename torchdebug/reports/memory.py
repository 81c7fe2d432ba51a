"""What `%memory` reports: who holds each device's memory, and what a reset or a release gave back."""

from dataclasses import dataclass
from enum import StrEnum

from torchdebug._util.sizes import format_size
from torchdebug._util.text import counted, listed, printable
from torchdebug.reports.parts import Heading, Part, Report, Table, Text

_MOST_ROWS = 15


class Role(StrEnum):
    """What a storage is for. One that has several roles counts under the one that is listed first here."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    GRAPHS = "graphs"
    OTHER = "other tensors"


@dataclass(frozen=True)
class Holder:
    """A variable that keeps memory alive, and how many bytes it keeps in each role."""

    name: str
    """As the user would type it."""
    sizes: tuple[tuple[Role, int], ...]
    storages: int
    shared: int = 0
    """The bytes that the variables in `shared_with` keep alive too."""
    shared_with: tuple[str, ...] = ()
    behind_views: int = 0
    """The bytes that are alive only because a much smaller view refers to their storage."""

    @property
    def size(self) -> int:
        return sum(size for _, size in self.sizes)

    def remarks(self) -> str:
        """Return the table's "what" column."""
        what = {Role.GRAPHS: "tensors saved by its graph", Role.OTHER: "tensors"}
        first_role, _ = self.sizes[0]
        if len(self.sizes) > 1:
            pieces = [", ".join(f"{what.get(role, role)} {format_size(size)}" for role, size in self.sizes)]
        elif first_role is Role.OTHER:
            pieces = [counted(self.storages, "tensor")]
        else:
            pieces = [what.get(first_role, first_role)]
        if self.behind_views > self.size / 4:
            pieces.append("a small view keeps its whole storage (.clone() it)")
        if self.shared_with:
            amount = "" if self.shared >= 0.995 * self.size else f"{format_size(self.shared)} "
            pieces.append(f"{amount}shared with {listed(self.shared_with, most=3)}")
        return "; ".join(pieces)


@dataclass(frozen=True)
class DeviceMemory:
    """The figures of one device, in bytes, and the variables that hold its memory."""

    device: str
    capacity: int
    other_processes: int
    reserved: int
    allocated: int
    unreleasable: int | None
    """The cache that a reset cannot return; None where the allocator does not say."""
    holders: tuple[Holder, ...]
    """The largest first."""
    rounding: int = 0
    """What the allocator handed out beyond the sizes asked for."""

    @property
    def unattributed(self) -> int:
        """The allocated bytes that neither a holder nor the rounding accounts for."""
        return max(0, self.allocated - self.rounding - sum(holder.size for holder in self.holders))

    def size_of(self, role: Role) -> int:
        return sum(size for holder in self.holders for kind, size in holder.sizes if kind is role)

    def parts(self) -> list[Part]:
        others = "other processes" if self.device == "cpu" else "other processes and contexts"
        reserved = "reserved (resident size)" if self.device == "cpu" else "reserved"
        stuck = "unknown" if self.unreleasable is None else format_size(self.unreleasable)
        figures = (
            f"capacity {format_size(self.capacity)}, {others} {format_size(self.other_processes)}, "
            f"{reserved} {format_size(self.reserved)}, cache that a reset cannot return {stuck}"
        )
        parts: list[Part] = [Heading(f"{self.device}: {format_size(self.allocated)} allocated")]
        parts.append(Text(figures, "muted"))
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
        where = "held inside a library"
        if self.device != "cpu":
            where += ", or a workspace such as cuBLAS's"
        remainder = [
            (counted(len(rest), "smaller holder"), sum(holder.size for holder in rest), ""),
            ("allocator rounding", self.rounding, ""),
            ("not attributed", self.unattributed, where),
        ]
        rows = [[Text(each.name), Text(format_size(each.size)), Text(each.remarks())] for each in shown]
        for name, size, remark in remainder:
            if size:
                rows.append([Text(cell, "muted") for cell in (name, format_size(size), remark)])
        return rows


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
        rows = []
        problems = []
        for reset in self.devices:
            allocated = reset.before.allocated, reset.after.allocated
            reserved = reset.before.reserved, reset.after.reserved
            rows.append([reset.device, *map(format_size, (*allocated, *reserved, reset.freed))])
            if reset.problem:
                problems.append(
                    Text(f"{reset.device} could not release its cache: {reset.problem}", "warning")
                )
        return [Table(columns, rows, right_aligned=columns[1:]), *problems]


@dataclass(frozen=True)
class Release(Report):
    """What came back when a failed cell's frames or cached outputs were let go."""

    released: tuple[str, ...]
    """What was let go, in words."""
    devices: tuple[DeviceReset, ...]
    still_held: tuple[tuple[str, int], ...]
    """The largest holders that were left alone, and their sizes."""

    def parts(self) -> list[Part]:
        return [Text(str(self))]

    def __str__(self) -> str:
        freed = {reset.device: reset.before.allocated - reset.after.allocated for reset in self.devices}
        least = max(0, *freed.values()) / 1000
        gains = [f"{format_size(size)} came back on {name}" for name, size in freed.items() if size > least]
        if self.released:
            line = f"Released {listed(self.released)}: {', '.join(gains) or '0 B came back'}."
        else:
            line = "; ".join(["No traceback or cached output held any tensor", *gains]) + "."
        if self.still_held:
            names = [f"{name} ({format_size(size)})" for name, size in self.still_held]
            line += f" Still held by {listed(names)}; del what you no longer need."
        return printable(line)


@dataclass(frozen=True)
class AllocatorChange(Report):
    """A change to the settings of the CUDA allocator."""

    changed: str
    kept: str
    """The earlier settings that still apply. Both are written as in PYTORCH_CUDA_ALLOC_CONF."""
    at_run_time: bool
    """Whether torch's setter was used, rather than the environment alone."""

    def parts(self) -> list[Part]:
        if self.at_run_time:
            how = "with torch's run-time setter. It applies to new allocations from now on."
        else:
            how = "in the environment (PYTORCH_CUDA_ALLOC_CONF). It takes effect when torch is imported."
        kept = f" Kept {self.kept}." if self.kept else ""
        return [Text(f"Set {self.changed} {how}{kept}")]

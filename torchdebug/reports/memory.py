"""What is allocated on each device, and who holds it."""

from dataclasses import dataclass
from enum import StrEnum

from torchdebug._util.sizes import format_size
from torchdebug._util.text import counted, listed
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

"""What a cache reset gave back."""

from dataclasses import dataclass

from torchdebug._util.sizes import format_size
from torchdebug.reports.parts import Part, Report, Table, Text
from torchdebug.reports.reading import Reading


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

"""What came back when failed frames or cached outputs were let go."""

from dataclasses import dataclass

from torchdebug._util.sizes import format_size
from torchdebug._util.text import listed, printable
from torchdebug.reports.parts import Part, Report, Text
from torchdebug.reports.reset import DeviceReset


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

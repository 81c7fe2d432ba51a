"""Byte sizes, as people type them and as torch prints them."""

import re
from dataclasses import dataclass

from torchdebug._util.exceptions import OptionError

KIB = 2**10
MIB = 2**20
GIB = 2**30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(%|b|bytes?|[kmgt](?:i?b|i)?)?", re.IGNORECASE | re.ASCII)
# No device has this many megabytes, so a plain number from here up can only mean bytes.
_FEWEST_PLAIN_BYTES = 256 * KIB


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a percentage of a device that may not be known yet."""

    amount: float
    is_percentage: bool = False

    def of(self, capacity: int) -> int:
        return round(self.amount * capacity / 100 if self.is_percentage else self.amount)


def parse_size(typed: str | int, *, may_be_zero: bool = False) -> Size:
    """Read `2GB` (decimal), `2GiB`, `512m` and `1.5g` (binary), `80%`, or a large number of bytes."""
    match = _SIZE.fullmatch(str(typed).strip())
    if not match:
        raise OptionError(f"{typed!r} is not a size: write it like 2GB, 2GiB, 512m or 80%")
    number = float(match[1])
    unit = (match[2] or "b").lower()
    if may_be_zero and not number:
        return Size(0)
    if match[2] is None and 0 < number < _FEWEST_PLAIN_BYTES:
        raise OptionError(f"{typed!r} needs a unit: write it like {_with_unit(number)}")
    if unit == "%":
        if not 0 < number <= 100:
            raise OptionError(f"{typed!r} is not a share of the device: give more than 0% and at most 100%")
        return Size(number, is_percentage=True)
    base = 1000 if unit in ("kb", "mb", "gb", "tb") else 1024
    power = "bkmgt".index(unit[0])
    amount = number * base**power
    if amount < 1:
        raise OptionError(f"{typed!r} leaves no memory at all: give a size like 2GB, 2GiB, 512m or 80%")
    return Size(amount)


def _with_unit(number: float) -> str:
    """Return the likely meanings of a size that has no unit."""
    if number < 1:
        return f"{number:g}GB or {100 * number:g}%"
    if number <= 100:
        return f"{number:g}GB, {number:g}MB or {number:g}%"
    return f"{number:g}MB, or {number:g}B for bytes"


def unit_for(size: float) -> tuple[str, int]:
    """The binary unit in which `size` reads best, and the bytes in that unit."""
    for power, name in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size) >= 1024**power:
            return name, 1024**power
    return "B", 1


def format_size(size: float) -> str:
    """Three significant digits in binary units: `512 B`, `1.50 KiB`, `384 MiB`, `7.61 GiB`."""
    name, factor = unit_for(size)
    value = size / factor
    if factor == 1 or abs(value) >= 99.95:
        return f"{value:.0f} {name}"
    if abs(value) >= 9.995:
        return f"{value:.1f} {name}"
    return f"{value:.2f} {name}"

"""The options of a run, checked before any of the user's code runs."""

import math
import os
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Literal

from torchdebug._util.exceptions import OptionError
from torchdebug._util.sizes import parse_size

USUAL_RETRIES = 3


@dataclass(frozen=True)
class OutputBound:
    """A breakpoint on the modules that match `glob`: an output is NaN, or above `bound` in magnitude."""

    glob: str
    bound: float


@dataclass(frozen=True)
class Options:
    repeat: int = 1
    max_steps: int | None = None
    checkpoint: Literal["all", "fit", "off"] = "all"
    modules: tuple[str, ...] = ()
    limit: str | int | None = None
    host_limit: str | int | None = None
    reset: Literal["never", "epoch"] | int = "epoch"
    retries: int | None = None
    """None resumes, and runs a step again only where another option or `run.step` asks for that."""
    split: bool = False
    snapshot: Literal["step", "epoch"] | None = None
    snapshot_dir: str | os.PathLike[str] | None = None
    checks: bool = True
    check_finite: bool = False
    trace: bool = False
    compare: bool = False
    log: bool = False
    breaks: tuple[int | str, ...] = ()

    def __post_init__(self) -> None:
        _at_least("repeat", self.repeat, 1)
        if self.retries is not None:
            _at_least("retries", self.retries, 0)
        if self.max_steps is not None:
            _at_least("max-steps", self.max_steps, 1)
        if self.checkpoint not in ("all", "fit", "off"):
            raise OptionError(f"--checkpoint takes all, fit or off, not {self.checkpoint!r}")
        if self.reset not in ("never", "epoch") and (type(self.reset) is not int or self.reset < 1):
            raise OptionError(f"--reset takes never, epoch or a number of steps, not {self.reset!r}")
        if self.snapshot not in (None, "step", "epoch"):
            raise OptionError(f"--snapshot takes step or epoch, not {self.snapshot!r}")
        if self.modules and self.checkpoint == "off":
            raise OptionError("--modules says where to checkpoint, but --checkpoint is off; drop one of them")
        if self.limit is not None:
            parse_size(self.limit)
        if self.host_limit is not None:
            parse_size(self.host_limit, may_be_zero=True)
        for typed in self.breaks:
            _parse_breakpoint(typed)

    @property
    def break_steps(self) -> list[int]:
        return [each for each in map(_parse_breakpoint, self.breaks) if isinstance(each, int)]

    @property
    def output_bounds(self) -> list[OutputBound]:
        return [each for each in map(_parse_breakpoint, self.breaks) if isinstance(each, OutputBound)]

    @property
    def folder(self) -> Path | None:
        return None if self.snapshot_dir is None else Path(self.snapshot_dir).expanduser()

    @property
    def snapshots_epochs(self) -> bool:
        return self.snapshot == "epoch" or self.snapshot_dir is not None

    @property
    def recovers(self) -> bool:
        """Whether anything is done about running out of memory."""
        return self.retries != 0

    def retries_for(self, *, is_run_step: bool) -> int:
        """Return how often a unit of the user's code may be run again after it has run out of memory."""
        if self.retries is not None:
            return self.retries
        is_asked = is_run_step or self.split or self.snapshot is not None or self.snapshot_dir is not None
        return USUAL_RETRIES if is_asked else 0


def _parse_breakpoint(typed: object) -> int | OutputBound:
    """Read `20` or `'transformer.h.*.mlp > 1e4'`."""
    text = str(typed).strip()
    digits = text.replace(",", "").replace("_", "")
    if digits.isdecimal() and int(digits) >= 1:
        return int(digits)
    glob, _, number = text.partition(">")
    try:
        bound = float(number)
    except ValueError:
        bound = math.nan
    if glob.strip() and bound >= 0:
        return OutputBound(glob.strip(), bound)
    raise OptionError(
        f"--break takes a step from 1 up, or a module and a bound such as 'encoder.*.mlp > 1e4', not {text!r}"
    )


def _at_least(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"--{name} takes a whole number from {least} up, not {value!r}")

"""The line of `%%train_step`."""

import argparse
import keyword
import re
from contextlib import suppress

from torchdebug.notebook.magics import LineParser

_DESCRIPTION = """\
Run a training cell inside gradient checkpoint scopes, plot its memory, and retry a step that runs out
of memory. The cell gives the same weights, bit for bit, as it does without this line."""

_EPILOG = """\
examples:
  %%train_step
  %%train_step --checkpoint fit --limit 6GB -o report
  %%train_step -n 100 --modules 'transformer.h.*'

Write {name} or $name for the value of a variable."""

_THOUSANDS = re.compile(r",(?=\d{3}\b)")
_LIMIT_WITHOUT_UNIT = re.compile(r"(^| )--(?:host-)?limit[ =][\d.]+$")


class _Parser(LineParser):
    def regroup(self, words: list[str]) -> list[str]:
        """`--limit 2 GB` needs no quotes."""
        grouped: list[str] = []
        for word in words:
            if _LIMIT_WITHOUT_UNIT.search(" ".join(grouped[-2:])) and not word.startswith("-"):
                grouped[-1] += f" {word}"
            else:
                grouped.append(word)
        return grouped


def _interval(text: str) -> str | int:
    return int(text) if text.isdecimal() else text.lower()


def _count(text: str) -> int:
    with suppress(ValueError):
        if (number := float(_THOUSANDS.sub("", text))).is_integer():
            return int(number)
    hint = f"; for a variable's value write {{{text}}}" if text.isidentifier() and text != "None" else ""
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number{hint}")


def _variable(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a variable name; try -o report")
    return text


PARSER = _Parser("%%train_step", _DESCRIPTION, _EPILOG)
_add = PARSER.add_argument
_add("-n", "--repeat", type=_count, default=1, metavar="N", help="run the cell's body N times")
_add("--max-steps", type=_count, metavar="N", help="stop cleanly after N steps")
_add(
    "--checkpoint",
    type=str.lower,
    default="all",
    metavar="all|fit|off",
    help="all (default): least memory. fit: recompute only what is needed to fit the device or --limit. "
    "off: never",
)
_add(
    "--modules",
    action="append",
    default=[],
    metavar="GLOB",
    help="open scopes around these modules only; repeatable",
)
_add(
    "--limit",
    metavar="SIZE",
    help="cap tensor memory, on a CPU too: 2GB, 2GiB, 512m or 80%%. Past it, allocation raises "
    "torch.OutOfMemoryError",
)
_add(
    "--host-limit",
    metavar="SIZE",
    help="the most that may be moved to the host when memory runs out (default: half of the free host "
    "memory; 0: never move)",
)
_add(
    "--reset",
    type=_interval,
    default="epoch",
    metavar="never|epoch|N",
    help="reset caches. epoch (default): at the start, between epochs and at the end. N: that, and every "
    "N steps. never: only before a retry",
)
_add(
    "--retries",
    type=_count,
    default=3,
    metavar="N",
    help="reruns of a failing step (default 3; 0 turns all recovery off)",
)
_add(
    "--split",
    action="store_true",
    help="allow splitting the batch as a last resort, which changes the numbers",
)
_add(
    "--snapshot", type=str.lower, metavar="step|epoch", help="keep a host copy of the weights to roll back to"
)
_add("--snapshot-dir", metavar="DIR", help="also keep the last epochs' snapshots on disk")
_add("--no-checks", action="store_false", dest="checks", help="look for no findings")
_add(
    "--check-finite",
    action="store_true",
    help="stop before an update with a NaN or infinite loss or gradient",
)
_add(
    "--trace",
    action="store_true",
    help="slower: remember each operation's module and line, for errors in backward and NaNs",
)
_add(
    "--compare",
    action="store_true",
    help="run the first step in each checkpoint mode, restoring the state, and show peak and time",
)
_add("--shell", action="store_true", help="open debug_shell before the first step")
_add("--log", action="store_true", help="print a memory line per step")
_add("-o", type=_variable, dest="output", metavar="NAME", help="bind the run's report to NAME")

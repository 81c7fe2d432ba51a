"""Choosing which frames and calls to show. Needs no torch."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from torchdebug._introspect.frames import Frame
from torchdebug._util.text import counted, listed
from torchdebug.reports.error import Gap

_Item = TypeVar("_Item")

_LONGEST_CYCLE = 12
_FEWEST_TURNS = 4
_MOST_MESSAGE_LINES = 50
_MORE_KEYS = re.compile(r'(: "[^"]*", "[^"]*", "[^"]*")((?:, "[^"]*"){2,})')
_MORE_SIZES = re.compile(r"((?:\n\tsize mismatch.*){2})((?:\n\tsize mismatch.*){2,})")
_FOLDED_FRAMES = re.compile(
    r'(?:^  File "[^"\n]*(?:-packages[/\\]torch|[/\\]torchdebug[/\\]_torch_private)[/\\].*\n(?:    .*\n)*)+',
    re.MULTILINE,
)


def worth_showing(frames: Sequence[Frame]) -> list[Frame]:
    """The user's own frames, and the line of a library's model that failed, which names the operands."""
    shown = [frame for frame in frames if frame.library is None and not _asks_to_be_hidden(frame)]
    last = next((frame for frame in reversed(frames) if frame.library not in ("torch", "contextlib")), None)
    return [*shown, last] if last and not (shown and shown[-1] is last) else shown


def folded(frames: Sequence[Frame], is_silent: Callable[[Frame], bool]) -> list[Frame | Gap]:
    """The frames worth showing, and gaps for the rest. Silent frames alone make no gap between two shown."""
    shown = set(map(id, worth_showing(frames)))
    entries: list[Frame | Gap] = []
    run: list[Frame] = []
    for frame in frames:
        if id(frame) not in shown:
            run.append(frame)
            continue
        entries += [frame] if all(map(is_silent, run)) else [_gap(run), frame]
        run = []
    return [*entries, _gap(run)] if run else entries


def shortened(
    items: Sequence[_Item], key: Callable[[_Item], Hashable], noun: str, most: int
) -> list[_Item | Gap]:
    """`items` with each cycle shown once, and with the middle left out if more than `most` remain."""
    keys = list(map(key, items))
    kept: list[_Item | Gap] = []
    index = 0
    while index < len(items):
        period, turns = _cycle_at(keys, index)
        kept += items[index : index + period]
        if turns > 1:
            count = sum(not isinstance(item, Gap) for item in kept[-period:])
            what = f"the {noun} above repeats" if count == 1 else f"the {count} {noun}s above repeat"
            kept.append(Gap(f"{what} {turns - 1:,} more times"))
        index += period * turns
    if len(kept) <= most:
        return kept
    head = most // 3
    tail = most - most // 3
    return [*kept[:head], Gap(counted(len(kept) - most, f"more {noun}")), *kept[-tail:]]


def folded_message(message: str) -> str:
    """Fold torch's frames in a traceback that a message quotes, and cut the middle out of a long one."""

    def fold(frames: re.Match[str]) -> str:
        return f"    ... {counted(frames[0].count('  File '), 'frame')} in torch ...\n"

    if message.startswith("Error(s) in loading state_dict"):
        message = _MORE_KEYS.sub(lambda more: f"{more[1]} and {more[2].count(',')} more", message)
        message = _MORE_SIZES.sub(
            lambda more: f"{more[1]}\n\t... and {more[2].count('size mismatch')} more", message
        )
    lines = _FOLDED_FRAMES.sub(fold, message).rstrip().split("\n")
    if len(lines) > _MOST_MESSAGE_LINES:
        half = _MOST_MESSAGE_LINES // 2
        lines[half:-half] = [f"    ... {counted(len(lines) - 2 * half, 'more line')} ..."]
    return "\n".join(lines)


def _cycle_at(keys: Sequence[Hashable], start: int) -> tuple[int, int]:
    """The length of the cycle that begins at `start`, and its turns; 1 and 1 if there is none."""
    for period in range(1, _LONGEST_CYCLE + 1):
        end = start + period
        while end < len(keys) and keys[end] == keys[end - period]:
            end += 1
        if (turns := (end - start) // period) >= _FEWEST_TURNS:
            return period, turns
    return 1, 1


def _gap(frames: Sequence[Frame]) -> Gap:
    libraries = list(dict.fromkeys(frame.library or "hidden code" for frame in frames))
    return Gap(f"{counted(len(frames), 'frame')} in {listed(libraries)}")


def _asks_to_be_hidden(frame: Frame) -> bool:
    return "__tracebackhide__" in frame.code.co_varnames and frame.locals.get("__tracebackhide__") is True

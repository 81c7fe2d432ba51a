"""Turns a traceback into plain data: the frames worth showing, with their source and their values."""

import inspect
import linecache
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

from torchdebug._introspect.frames import Frame, frames_of, is_top_level, shown_chain
from torchdebug._introspect.source import SourcePosition, place_of, span_of
from torchdebug._torch_private.module_calls import is_plumbing
from torchdebug._util.text import counted, listed
from torchdebug.errors.failure import Failure, message_of
from torchdebug.errors.variables import is_simple, loop_counters, statement_values, tensors_among
from torchdebug.reports.error import Gap, Raised, ShownFrame, SourceLine, Variable

_MOST_EXCEPTIONS = 5
_MOST_FRAMES = 18
_MOST_LINES = 6
_LINES_BEFORE = 2
_LONGEST_LINE = 300
_MOST_TENSORS = 8
_MOST_PARAMETERS = 5
_Item = TypeVar("_Item")

_LONGEST_CYCLE = 12
_FEWEST_TURNS = 4
_MOST_MESSAGE_LINES = 50
_STYLES = re.compile(r"\x1b\[[01]m")  # torch puts part of a message in bold.
_MORE_KEYS = re.compile(r'(: "[^"]*", "[^"]*", "[^"]*")((?:, "[^"]*"){2,})')
_MORE_SIZES = re.compile(r"((?:\n\tsize mismatch.*){2})((?:\n\tsize mismatch.*){2,})")
_FOLDED_FRAMES = re.compile(
    r'(?:^  File "[^"\n]*(?:-packages[/\\]torch|[/\\]torchdebug[/\\]_torch_private)[/\\].*\n(?:    .*\n)*)+',
    re.MULTILINE,
)


def exceptions_of(error: BaseException, failure: Failure) -> tuple[Raised, ...]:
    """Return the chained exceptions in the order they were raised. A long chain loses its middle."""
    chain = [link for link in shown_chain(error) if link is error or not _is_a_first_try(link, error)]
    del chain[_MOST_EXCEPTIONS - 1 : -1]
    exceptions = []
    for following, link in zip([None, *chain], chain, strict=False):
        frames = _frames(frames_of(link.__traceback__), failure, hint=link is failure.error)
        notes = vars(link).get("__notes__")
        notes = [note for note in notes if type(note) is str] if type(notes) is list else []
        raised = Raised(type(link).__name__, "\n".join([_folded_message(message_of(link)), *notes]), frames)
        if following is not None:
            raised = replace(raised, leads_on_as="context" if following.__cause__ is None else "cause")
        exceptions.append(raised)
    return tuple(reversed(exceptions))


def _is_a_first_try(link: BaseException, error: BaseException) -> bool:
    """Whether torch caught `link`, tried again and failed in the same way, as `default_collate` does."""
    is_inside = all(frame.library == "torch" for frame in frames_of(link.__traceback__))
    return is_inside and type(link) is type(error) and message_of(link) == message_of(error)


def _frames(frames: Sequence[Frame], failure: Failure, *, hint: bool) -> tuple[ShownFrame | Gap, ...]:
    entries = shortened(
        _folded(frames),
        lambda entry: entry if isinstance(entry, Gap) else (id(entry.code), entry.line),
        "frame",
        _MOST_FRAMES,
    )
    shown = [entry for entry in entries if isinstance(entry, Frame)]
    # A line in a library's model says where it failed; the user's last line says with what.
    users = [frame for frame in shown if frame.library is None]
    detailed = shown[-1:] + users[-1:]
    excerpts = [
        entry if isinstance(entry, Gap) else _excerpt(entry, failure, entry in detailed) for entry in entries
    ]
    gaps = [(index, entry) for index, entry in enumerate(excerpts) if isinstance(entry, Gap)]
    if gaps and hint:
        excerpts[gaps[-1][0]] = replace(gaps[-1][1], hint=failure.host.unfold)
    return tuple(excerpts)


def _excerpt(frame: Frame, failure: Failure, is_detailed: bool) -> ShownFrame:
    place = place_of(frame)
    simple = loop_counters(frame, place)
    variables = []
    if is_detailed:
        values = statement_values(frame, place)
        simple |= {name: value for name, value in values.items() if is_simple(value)}
        tensors = list(tensors_among(values).items())[:_MOST_TENSORS]
        variables = [Variable(name, failure.describe(tensor)) for name, tensor in tensors]
    variables += [Variable(name, repr(value)) for name, value in simple.items()]
    source = _source(frame, place, _LINES_BEFORE if is_detailed and frame.library is None else 0)
    where = failure.host.place(frame.code.co_filename, frame.line)
    return ShownFrame(where, frame.line, _signature(frame), source, tuple(variables))


def _source(frame: Frame, place: SourcePosition, before: int) -> tuple[SourceLine, ...]:
    """Return the failing statement's lines, with the failing expression marked, after `before` more."""
    first_line, first_column, last_line, last_column = span_of(frame) or (frame.line, 0, frame.line, 0)
    if place.statement is None or hasattr(place.statement, "body"):  # Leave out the body of a block.
        first = min(first_line, frame.line)
        last = frame.line
    else:
        first = place.statement.lineno
        last = place.statement.end_lineno or frame.line
    top = 1 if is_top_level(frame.code) else frame.code.co_firstlineno + 1
    start = min(max(first - before, top), first)
    start = max(start, frame.line - _MOST_LINES // 2)
    lines: list[SourceLine] = []
    for number in range(start, min(last, start + _MOST_LINES - 1) + 1):
        text = linecache.getline(frame.code.co_filename, number, frame.live.f_globals).rstrip()
        if number < first and not text:  # What is above a blank line is about something else.
            lines.clear()
        elif text:
            left = _column(text, first_column) if number == first_line else 0
            right = _column(text, last_column) if number == last_line else len(text)
            text = text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..."
            marked = (left, right) if first_line <= number <= last_line else (0, 0)
            lines.append(SourceLine(number, text, marked))
    return tuple(lines)


def _column(text: str, offset: int) -> int:
    """Convert an offset in UTF-8 bytes, as Python gives it, to one in characters."""
    return len(text.encode(errors="replace")[:offset].decode(errors="ignore"))


def _signature(frame: Frame) -> str:
    if is_top_level(frame.code):
        return ""
    names, rest, keywords = inspect.getargs(frame.code)
    names = [name for name in names if name.isidentifier()]
    names += [f"{stars}{name}" for stars, name in (("*", rest), ("**", keywords)) if name]
    shown = [*names[:_MOST_PARAMETERS], "..."] if len(names) > _MOST_PARAMETERS else names
    return f"{frame.code.co_qualname}({', '.join(shown)})"


def worth_showing(frames: Sequence[Frame]) -> list[Frame]:
    """Return the user's own frames, and the last of a library other than torch, which names the operands."""
    shown = [frame for frame in frames if frame.library is None and not _asks_to_be_hidden(frame)]
    last = next((frame for frame in reversed(frames) if frame.library not in ("torch", "contextlib")), None)
    return [*shown, last] if last and not (shown and shown[-1] is last) else shown


def _folded(frames: Sequence[Frame]) -> list[Frame | Gap]:
    """Replace each run of other frames with a gap. Only the wrappers of a module call leave none."""
    shown = set(map(id, worth_showing(frames)))
    entries: list[Frame | Gap] = []
    run: list[Frame] = []
    for frame in frames:
        if id(frame) not in shown:
            run.append(frame)
            continue
        if not all(each.library == "torch" and is_plumbing(each.live) for each in run):
            entries.append(_gap(run))
        entries.append(frame)
        run = []
    return [*entries, _gap(run)] if run else entries


def shortened(
    items: Sequence[_Item], key: Callable[[_Item], Hashable], noun: str, most: int
) -> list[_Item | Gap]:
    """Show each repeating cycle of `items` once, and leave the middle out if more than `most` remain."""
    keys = list(map(key, items))
    kept: list[_Item | Gap] = []
    index = 0
    while index < len(items):
        period, turns = _cycle_at(keys, index)
        kept += items[index : index + period]
        if turns > 1:
            count = len([item for item in kept[-period:] if not isinstance(item, Gap)])
            what = f"the {noun} above repeats" if count == 1 else f"the {count} {noun}s above repeat"
            kept.append(Gap(f"{what} {turns - 1:,} more times"))
        index += period * turns
    if len(kept) <= most:
        return kept
    head = most // 3
    tail = most - head
    return [*kept[:head], Gap(counted(len(kept) - most, f"more {noun}")), *kept[-tail:]]


def _folded_message(message: str) -> str:
    """Fold torch's frames in a traceback that a message quotes, and cut the middle out of a long one."""

    def fold(frames: re.Match[str]) -> str:
        return f"    ... {counted(frames[0].count('  File '), 'frame')} in torch ...\n"

    message = _STYLES.sub("", message)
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
    """Return the length of the cycle that begins at `start`, and its turns; 1 and 1 if there is none."""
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

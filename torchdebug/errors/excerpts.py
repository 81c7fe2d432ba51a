"""A traceback as plain data: the frames worth showing, with their source and their values."""

import inspect
import linecache
from collections.abc import Sequence
from dataclasses import replace

from torchdebug._introspect.frames import Frame, frames_of, is_top_level, shown_chain
from torchdebug._introspect.source import SourcePosition, place_of, span_of
from torchdebug._torch_private.module_calls import is_plumbing
from torchdebug.errors.failure import Failure, message_of
from torchdebug.errors.folding import folded, folded_message, shortened
from torchdebug.errors.operands import is_simple, loop_counters, statement_values
from torchdebug.errors.variables import tensors_among
from torchdebug.reports.error import Gap, Raised, ShownFrame, SourceLine, Variable

_MOST_EXCEPTIONS = 5
_MOST_FRAMES = 18
_MOST_LINES = 6
_LINES_BEFORE = 2
_LONGEST_LINE = 300
_MOST_TENSORS = 8
_MOST_PARAMETERS = 5


def exceptions_of(error: BaseException, failure: Failure) -> tuple[Raised, ...]:
    """In the order in which they were raised. A very long chain keeps its start and its end."""
    chain = [link for link in shown_chain(error) if link is error or not _is_a_first_try(link, error)]
    del chain[_MOST_EXCEPTIONS - 1 : -1]
    exceptions = []
    for following, link in zip([None, *chain], chain, strict=False):
        frames = _frames(frames_of(link.__traceback__), failure, hint=link is failure.error)
        notes = vars(link).get("__notes__")
        notes = [note for note in notes if type(note) is str] if type(notes) is list else []
        raised = Raised(type(link).__name__, "\n".join([folded_message(message_of(link)), *notes]), frames)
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
        folded(frames, lambda frame: frame.library == "torch" and is_plumbing(frame.live)),
        lambda entry: entry if isinstance(entry, Gap) else (id(entry.code), entry.line),
        "frame",
        _MOST_FRAMES,
    )
    shown = [entry for entry in entries if isinstance(entry, Frame)]
    # A line in a library's model says where it failed; the user's last line says with what.
    detailed = [*shown[-1:], *[frame for frame in shown if frame.library is None][-1:]]
    excerpts = [
        entry if isinstance(entry, Gap) else _excerpt(entry, failure, any(entry is each for each in detailed))
        for entry in entries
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
    span = span_of(frame) or (frame.line, 0, frame.line, 0)
    is_compound = hasattr(place.statement, "body")
    first = min(span[0], frame.line) if is_compound or not place.statement else place.statement.lineno
    last = frame.line if is_compound or not place.statement else place.statement.end_lineno or frame.line
    start = max(first - before, 1 if is_top_level(frame.code) else frame.code.co_firstlineno + 1)
    start = max(min(start, first), frame.line - _MOST_LINES // 2)
    lines: list[SourceLine] = []
    for number in range(start, min(last, start + _MOST_LINES - 1) + 1):
        text = linecache.getline(frame.code.co_filename, number, frame.live.f_globals).rstrip()
        if number < first and not text:  # What is above a blank line is about something else.
            lines.clear()
        elif text:
            left = _column(text, span[1]) if number == span[0] else 0
            right = _column(text, span[3]) if number == span[2] else len(text)
            text = text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..."
            lines.append(SourceLine(number, text, (left, right) if span[0] <= number <= span[2] else (0, 0)))
    return tuple(lines)


def _column(text: str, offset: int) -> int:
    return len(text.encode(errors="replace")[:offset].decode(errors="ignore"))


def _signature(frame: Frame) -> str:
    if is_top_level(frame.code):
        return ""
    names, rest, keywords = inspect.getargs(frame.code)
    names = [name for name in names if name.isidentifier()]
    names += [f"{stars}{name}" for stars, name in (("*", rest), ("**", keywords)) if name]
    shown = [*names[:_MOST_PARAMETERS], "..."] if len(names) > _MOST_PARAMETERS else names
    return f"{frame.code.co_qualname}({', '.join(shown)})"

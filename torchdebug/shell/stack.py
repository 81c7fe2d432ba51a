"""The frames of an error and of those behind it, numbered and labelled by module path."""

import linecache
import os
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from torchdebug._introspect.frames import Frame, frames_of, library_of
from torchdebug._introspect.module_paths import ROOT
from torchdebug._introspect.tensors import tensors_by_path
from torchdebug._introspect.values import type_name
from torchdebug._torch_private.module_calls import is_module
from torchdebug._util.interpreter import is_function, locals_of, short_name
from torchdebug._util.text import listed
from torchdebug.errors.failure import Failure
from torchdebug.errors.host import current_host
from torchdebug.errors.module_stack import ModuleCall, calls_in
from torchdebug.reports.frames import FrameInfo

_LINES_BEFORE = 6
_LINES_AFTER = 2
_LONGEST_MESSAGE = 200
_MOST_ERRORS = 50
_MOST_ITEMS = 1000
_BATCH_NAMES = ("batch", "inputs")


class NoSuchFrame(LookupError):
    """What the user typed names no frame. The message is a sentence for them, with the choices."""


@dataclass(frozen=True)
class Stack:
    """The numbered frames of an error and of those chained to it, as plain data that pins no memory.

    The frames of the last error come first, outermost first.
    """

    frames: tuple[FrameInfo, ...]
    start: int
    """The frame that a post-mortem opens on."""
    root_name: str = ""
    """What the error's report calls the outermost module."""

    def find(self, word: str) -> int:
        """The frame that `word` names: a number, a module path, or else a function."""
        if word.isdecimal() and len(word) < 10 and int(word) < len(self.frames):
            return int(word)
        dotted = word.replace("[", ".").replace("]", "").lstrip(".")
        path = ROOT if dotted in ("root", self.root_name) else dotted
        for matches in (
            [frame for frame in self.frames if frame.module_path in (word, path)],
            [frame for frame in self.frames if word in (frame.function, frame.function.rpartition(".")[2])],
            [frame for frame in self.frames if path.endswith(f".{frame.module_path}")],  # model.head.1
        ):
            if matches:
                return [frame for frame in matches if frame.error == matches[0].error][-1].number
        paths = list({frame.module_path: None for frame in self.frames if frame.module_path})
        choices = f"a number from 0 to {len(self.frames) - 1}"
        if paths:
            choices += f", or a module path: {listed(paths, most=30)}"
        raise NoSuchFrame(f"There is no frame {word!r}. Choose {choices}.")

    def ambiguity(self, word: str) -> str | None:
        """A sentence if `word` is both a frame's number and the path of another frame's module."""
        other = next((frame.number for frame in self.frames if frame.module_path == word), None)
        if word.isdecimal() and other is not None and other != self.find(word):
            return f"This is frame {word}. For the module named {word}, write .{word} or {other}."
        return None


def read_stack(error: BaseException, batch: object = None) -> tuple[Stack, list[FrameType]]:
    """Return the stack, and the live frame for each of its entries. It starts where `batch` is, if given."""
    infos: list[FrameInfo] = []
    live: list[FrameType] = []
    for title, frames, paths in _sections(error):
        for frame in frames:
            function, path = paths.get(frame.live, (short_name(frame.code), None))
            where = _location(frame), frame.line, _source(frame)
            infos.append(FrameInfo(len(infos), function, path, *where, frame.library is None, title))
            live.append(frame.live)
    failure = Failure(error)
    if not failure.calls and error.__context__ is not None:
        failure = Failure(error.__context__)
    root_name = failure.layer_at("").name if failure.calls else ""
    if isinstance(error, Exception):
        start = _start_after_error(infos, live)
    else:
        start = _start_in_training(infos, live, batch)
    return Stack(tuple(infos), start, root_name), live


def _start_after_error(infos: list[FrameInfo], live: list[FrameType]) -> int:
    """Choose the innermost frame of the user's code or of a module call.

    If that is the cell, which only called a trainer, choose the trainer's frame that has the batch.
    """
    of_interest = [info for info in infos if info.is_users or info.module_path] or infos
    if not of_interest:
        return 0
    error = of_interest[0].error
    innermost = max(info.number for info in of_interest if info.error == error)
    if not is_function(live[innermost].f_code):
        for info in reversed(infos[innermost + 1 :]):
            if info.error == error and _is_a_trainers_step(live[info.number]):
                return info.number
    return innermost


def _start_in_training(infos: list[FrameInfo], live: list[FrameType], batch: object) -> int:
    """Choose a frame of a run that was paused or interrupted, where it is chance which layer was running.

    That is the user's frame with `batch`, or the innermost that is the user's or a trainer's step. Between
    a trainer's steps it is the innermost with the model.
    """
    # An interrupt that Lightning has turned into SystemExit is listed after it, and so comes first here.
    inner_first = infos[::-1]
    for info in inner_first:
        if info.is_users and _holds(live[info.number], batch):
            return info.number
    with_model = None
    for info in inner_first:
        frame = live[info.number]
        if _is_a_trainers_step(frame):
            return info.number
        if info.is_users:
            return info.number if with_model is None or is_function(frame.f_code) else with_model
        if with_model is None and _is_a_trainers(frame) and is_module(locals_of(frame).get("model")):
            with_model = info.number
    return _start_after_error(infos, live)


def _holds(frame: FrameType, batch: object) -> bool:
    wanted, _ = tensors_by_path(batch, _MOST_ITEMS)
    if not wanted:
        return False
    held, _ = tensors_by_path(dict(locals_of(frame)), _MOST_ITEMS, depth=2)
    identities = {id(tensor) for _, tensor in held}
    return any(id(tensor) in identities for _, tensor in wanted)


def _is_a_trainers(frame: FrameType) -> bool:
    return library_of(frame) not in (None, "torch")


def _is_a_trainers_step(frame: FrameType) -> bool:
    if not _is_a_trainers(frame):
        return False
    variables = locals_of(frame)
    return any(tensors_by_path(variables.get(name), _MOST_ITEMS)[0] for name in _BATCH_NAMES)


def _sections(error: BaseException) -> Iterator[tuple[str, list[Frame], dict[FrameType, tuple[str, str]]]]:
    """For each error its title and frames, and the title and path of each frame that is a module call."""
    pending: list[tuple[str, BaseException, list[Frame]]] = [("", error, [])]
    seen = {id(error)}
    while pending:
        relation, link, outer = pending.pop(0)
        frames = frames_of(link.__traceback__)
        # A cause's traceback starts where it was caught, but its module paths start further out.
        caught = [index for index, frame in enumerate(outer) if frames and frame.live is frames[0].live]
        whole = outer[: min(caught, default=0)] + frames
        calls = calls_in(link, whole)
        paths = {call.frame: (call.title, call.path) for call in calls if call.frame is not None}
        yield relation + _summary(link), _without_machinery(frames, calls), paths
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        following = [("Caused by ", link.__cause__), ("While handling ", link.__context__)]
        following += [("In the group: ", member) for member in members]
        for relation, each in following:
            if each is not None and id(each) not in seen and len(seen) < _MOST_ERRORS:
                seen.add(id(each))
                pending.append((relation, each, whole))


def _without_machinery(frames: list[Frame], calls: list[ModuleCall]) -> list[Frame]:
    """Leave out IPython's frames, and a library's on the way to a `forward`."""
    on_the_way: set[FrameType] = set()
    for call in calls:
        live = [frame.live for frame in call.frames]
        if (forward := call.frame) is not None:
            on_the_way.update(live[: live.index(forward)])
    return [
        frame
        for frame in frames
        if frame.library is None or (frame.library != "IPython" and frame.live not in on_the_way)
    ]


def _summary(error: BaseException) -> str:
    try:
        message = str(error).strip().partition("\n")[0]
    except Exception:
        message = ""
    if len(message) > _LONGEST_MESSAGE:
        message = message[:_LONGEST_MESSAGE] + "..."
    return f"{type_name(error)}: {message}" if message else type_name(error)


def _location(frame: Frame) -> str:
    filename = frame.code.co_filename
    if cell := current_host().cell_name(filename):
        return f"{cell.removeprefix('Cell ')}, line {frame.line}"
    name = frame.module_name if frame.library and frame.module_name else os.path.basename(filename)
    return f"{name}, line {frame.line}"


def _source(frame: Frame) -> tuple[tuple[int, str], ...]:
    lines = linecache.getlines(frame.code.co_filename, frame.live.f_globals)
    first = max(frame.line - _LINES_BEFORE, frame.code.co_firstlineno, 1)
    ends = [end for _, end, _, _ in frame.code.co_positions() if end]
    last = min(frame.line + _LINES_AFTER, max(ends, default=frame.line))
    shown = textwrap.dedent("".join(lines[first - 1 : last])).split("\n")
    return tuple((number, text) for number, text in enumerate(shown, first) if text.strip())

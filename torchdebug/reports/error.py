"""The report of an error as plain data, and its lines of text, plain or in a terminal's colours."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torchdebug._util.tensor_info import TensorInfo
from torchdebug._util.text import printable
from torchdebug.reports.decision import Decision, without_repeats
from torchdebug.reports.parts import Part, Preformatted, Report
from torchdebug.reports.timeline import EVALUATION

BETWEEN_STEPS = "the code around the steps"

_ATTRIBUTE = "_torchdebug_run_context"

# Takes a key of `_COLOURS` (or "") and a text, and returns the text as it is to be printed.
Paint: TypeAlias = Callable[[str, str], str]
_HEADER_WIDTH = 75
_VARIABLES_WIDTH = 100
_WIDEST_ALIGNED_CALL = 60
_LONGEST_PATH = 160
# Only the eight basic colours, which every theme adapts to its background.
_COLOURS = {"error": "31", "place": "32", "name": "34", "failing": "1", "strong": "1", "gap": "2"}
_LINKS = {
    "cause": "The above exception was the direct cause of the following exception:",
    "context": "During handling of the above exception, another exception occurred:",
}


@dataclass(frozen=True)
class RunContext:
    """What a training run knew when an error left it. It travels on the exception, for the error report."""

    step: int
    """The step that failed, counted from 1."""
    phase: str
    decisions: tuple[Decision, ...] = ()
    """What was decided each time that this step ran out of memory."""
    notes: tuple[str, ...] = ()
    """Sentences for the end of the report."""
    memory: tuple[str, ...] = ()
    """If memory ran out, sentences on where it went and what would help."""

    def place(self) -> str:
        """Return the words that follow "The run stopped", or "" before the first step."""
        if self.phase == EVALUATION and self.step > 1:
            return f"in evaluation, after step {self.step - 1}"
        if self.phase not in (BETWEEN_STEPS, EVALUATION):
            return f"in step {self.step} (counted from 1), in {self.phase}"
        return f"after step {self.step - 1}" if self.step > 1 else ""

    def attach(self, error: BaseException) -> None:
        vars(error)[_ATTRIBUTE] = self

    @staticmethod
    def of(error: BaseException) -> "RunContext | None":
        context = vars(error).get(_ATTRIBUTE)
        return context if isinstance(context, RunContext) else None


@dataclass(frozen=True)
class Variable:
    name: str
    value: TensorInfo | str
    """A tensor, or the `repr` of a number or a short string."""

    def __str__(self) -> str:
        if isinstance(self.value, str):
            return f"{self.name} = {self.value}"
        values = self.value.values
        # The range of indices or labels is often the cause; that of activations seldom is.
        if values and (values.has_non_finite or "int" in self.value.dtype):
            return f"{self.name}: {self.value} ({values})"
        return f"{self.name}: {self.value}"


@dataclass(frozen=True)
class SourceLine:
    number: int
    text: str
    failing: tuple[int, int] = (0, 0)
    """The columns of what was being evaluated."""


@dataclass(frozen=True)
class ShownFrame:
    place: str
    """`Cell In[2], line 14` or `File train.py:14`."""
    line: int
    function: str
    """`Net.forward(self, x)`; empty at the top level."""
    source: tuple[SourceLine, ...]
    variables: tuple[Variable, ...]


@dataclass(frozen=True)
class Gap:
    """Frames or module calls that are left out: `7 frames in torch`."""

    description: str
    hint: str = ""


@dataclass(frozen=True)
class Raised:
    """One exception of a chain."""

    kind: str
    message: str
    frames: tuple[ShownFrame | Gap, ...]
    leads_on_as: Literal["cause", "context"] | None = None
    """Whether this is the `__cause__` or the `__context__` of the next exception; None for the last."""


@dataclass(frozen=True)
class ShownCall:
    title: str
    path: str
    arguments: tuple[Variable, ...] = ()
    more_arguments: int = 0
    other_paths: tuple[str, ...] = ()
    """Where a module is shared, the other routes that the call may have taken."""


@dataclass(frozen=True, repr=False)
class ErrorReport(Report):
    """A failure explained. It holds no tensor, frame or module; `str()` of it is what a failed cell shows."""

    exceptions: tuple[Raised, ...]
    """In the order in which they were raised."""
    calls: tuple[ShownCall | Gap, ...] = ()
    module: str | None = None
    """The path of the module at fault."""
    causes: tuple[str, ...] = ()
    """Sentences that say what went wrong; none where the evidence is not enough."""
    run: RunContext | None = None

    def parts(self) -> Sequence[Part]:
        return [Preformatted(str(self))]

    def __str__(self) -> str:

        return "\n".join([*traceback_lines(self), *explanation_lines(self)])

    def __repr__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        return f"<ErrorReport of {self.exceptions[-1].kind}{where}>"


def plain(style: str, text: str) -> str:
    return printable(text)


def coloured(style: str, text: str) -> str:
    return f"\x1b[{_COLOURS[style]}m{printable(text)}\x1b[0m" if style and text else printable(text)


def traceback_lines(report: ErrorReport, paint: Paint = plain) -> list[str]:
    return [line for raised in report.exceptions for line in _exception(raised, paint)]


def explanation_lines(report: ErrorReport, paint: Paint = plain) -> list[str]:
    """What follows the traceback, starting with a blank line. The cause comes last, where the eye lands."""
    lines = []
    if report.calls:
        lines += [paint("strong", "Module call stack:"), *_calls(report.calls, paint)]
    run = report.run
    if run and not run.decisions and run.place():
        lines.append(paint("gap", f"The run stopped {run.place()}."))
    lines += [paint("strong", cause) for cause in report.causes]
    if run:
        lines += [paint("", str(each)) for each in (*run.notes, *without_repeats(run.decisions))]
    return ["", *lines] if lines else []


def _exception(raised: Raised, paint: Paint) -> Iterator[str]:
    kind = paint("error", raised.kind)
    yield kind + " Traceback (most recent call last)".rjust(_HEADER_WIDTH - len(raised.kind))
    for frame in raised.frames:
        if isinstance(frame, Gap):
            yield f"    {_gap(frame, paint)}"
        else:
            yield from _frame(frame, paint)
    yield f"{kind}: {printable(raised.message)}" if raised.message else kind
    if raised.leads_on_as:
        yield from ("", _LINKS[raised.leads_on_as], "")


def _frame(frame: ShownFrame, paint: Paint) -> Iterator[str]:
    place = paint("place", frame.place)
    yield f"{place}, in {paint('name', frame.function)}" if frame.function else place
    for line in frame.source:
        start, end = line.failing
        margin = f"> {line.number}".rjust(7, "-") if line.number == frame.line else f"{line.number:7}"
        code = (
            printable(line.text[:start]) + paint("failing", line.text[start:end]) + printable(line.text[end:])
        )
        yield f"{paint('place', margin)} {code}".rstrip()
    yield from (" " * 8 + paint("name", row) for row in _in_rows(frame.variables))


def _in_rows(variables: Sequence[Variable]) -> list[str]:
    rows: list[str] = []
    for text in map(str, variables):
        if rows and len(rows[-1]) + len(text) < _VARIABLES_WIDTH:
            rows[-1] += f"; {text}"
        else:
            rows.append(text)
    return rows


def _calls(calls: Sequence[ShownCall | Gap], paint: Paint) -> Iterator[str]:
    lengths = [len(_heading(call)) for call in calls if isinstance(call, ShownCall)]
    width = max((length for length in lengths if length <= _WIDEST_ALIGNED_CALL), default=0)
    for call in calls:
        if isinstance(call, Gap):
            yield _gap(call, paint)
            continue
        arguments = [str(argument) for argument in call.arguments]
        if call.more_arguments:
            arguments.append(f"{call.more_arguments} more")
        line = printable(_heading(call))
        if arguments:
            line = f"{line:{width}}   {paint('name', '; '.join(arguments))}"
        yield line


def _heading(call: ShownCall) -> str:
    half = _LONGEST_PATH // 2
    path = call.path if len(call.path) <= _LONGEST_PATH else f"{call.path[:half]} ... {call.path[-half:]}"
    if not call.other_paths:
        return f"({call.title}) {path}"
    others = ", ".join(call.other_paths[:2])
    if len(call.other_paths) > 2:
        others += ", ..."
    return f"({call.title}) {path} (or {others}: the same module)"


def _gap(gap: Gap, paint: Paint) -> str:
    hint = f" ({gap.hint})" if gap.hint else ""
    return paint("gap", f"... {gap.description} ...{hint}")

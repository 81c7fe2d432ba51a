"""From an exception to its report."""

from collections.abc import Iterator

from torchdebug._util.describe import describe_tensor
from torchdebug._util.interpreter import collector_paused
from torchdebug.errors.diagnoses import diagnose
from torchdebug.errors.excerpts import exceptions_of, shortened
from torchdebug.errors.failure import Failure
from torchdebug.errors.module_stack import ModuleCall, path_at_fault
from torchdebug.errors.trace_result import Location
from torchdebug.errors.variables import tensors_among
from torchdebug.reports.error import ErrorReport, Gap, ShownCall, Variable

_MOST_CALLS = 18
_MOST_ARGUMENTS = 4


def explain(exc: BaseException) -> ErrorReport:
    """Explain an exception from its traceback. `str()` of the report is the text that a failed cell shows.

    None of the user's code runs again, and the exception is left as it was.

    Raises:
        TypeError: if `exc` is not an exception.
    """
    if not isinstance(exc, BaseException):
        raise TypeError(f"explain() takes an exception, such as sys.last_value, and not {type(exc).__name__}")
    # Walking a large model starts full collections, which take longer than the walk itself.
    with collector_paused():
        failure = Failure(exc)
        # An interrupt has no cause in the code.
        causes, blamed = diagnose(failure) if isinstance(exc, Exception) else ((), None)
        calls, module = _call_stack(failure, blamed)
        return ErrorReport(exceptions_of(exc, failure), calls, module, causes, failure.run)


def _call_stack(failure: Failure, blamed: Location | None) -> tuple[tuple[ShownCall | Gap, ...], str | None]:
    """Return the rows of the module call stack, and the path of the module at fault.

    If the traceback has no module call, as in backward, the rows are those of the operation at fault.
    """
    if failure.calls:
        kept = shortened(failure.calls, lambda call: (call.title, call.path), "call", _MOST_CALLS)
        rows = (row for call in kept for row in _rows(call))
        return tuple(rows), path_at_fault(failure.calls)
    location = blamed or (failure.backward.location if failure.backward else None)
    if location is None:
        return (), None
    calls = [ShownCall(*call) for call in location.calls]
    return tuple(shortened(calls, lambda call: call, "call", _MOST_CALLS)), location.path


def _rows(call: ModuleCall | Gap) -> Iterator[ShownCall | Gap]:
    if isinstance(call, Gap):
        yield call
        return
    tensors = tensors_among(call.arguments)
    shown = [Variable(name, describe_tensor(tensors[name])) for name in list(tensors)[:_MOST_ARGUMENTS]]
    more = len(tensors) - len(shown)
    if call.method == "__init__":  # It is given sizes where `forward` is given tensors.
        shown += [Variable(name, str(value)) for name, value in call.arguments.items() if type(value) is int]
    yield ShownCall(call.title, call.path, tuple(shown), more, call.other_paths)
    if call.hook:
        yield ShownCall(call.hook, call.path)

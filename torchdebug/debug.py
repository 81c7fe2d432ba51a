"""The helpers of a debug shell, for ordinary cells and scripts: `torchdebug.debug.grad_norms(model)`.

Each returns a report, which shows itself as the last expression of a cell and can be printed.
"""

import inspect

from torchdebug._introspect.frames import library_of
from torchdebug._util.interpreter import locals_of
from torchdebug.shell.helpers import Helpers

__all__ = ["describe", "grad_norms", "nonfinite", "plot"]


def _callers_variables() -> dict[str, object]:
    frame = inspect.currentframe()
    while frame is not None and library_of(frame) == "torchdebug":
        frame = frame.f_back
    variables = {} if frame is None else {**frame.f_globals, **locals_of(frame)}
    # IPython keeps earlier outputs under these names.
    return {name: value for name, value in variables.items() if name != "Out" and not name.startswith("_")}


_helpers = Helpers(_callers_variables)
describe = _helpers.describe
grad_norms = _helpers.grad_norms
nonfinite = _helpers.nonfinite
plot = _helpers.plot

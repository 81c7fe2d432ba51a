"""A dataset that cannot be indexed, or that cannot be sent to a DataLoader's workers."""

import re
from collections.abc import Iterator

import numpy

from torchdebug._introspect.peek import is_a
from torchdebug._introspect.values import type_name
from torchdebug.errors.failure import Failure

_PANDAS_IN_A_WORKER = re.compile(
    r"DataLoader worker.*pandas.core.(series|frame|indexing)\.py.*KeyError: (?:np\.int64\()?(\d+)\)?\s*$",
    re.DOTALL,
)
_UNPICKLABLE = re.compile(r"Can't (pickle|get) (local object|.*<lambda>)")


def diagnose(failure: Failure) -> Iterator[str]:
    if isinstance(failure.error, KeyError):
        yield from _pandas_lookup(failure)
    elif _UNPICKLABLE.search(failure.message) and failure.inside("torch.utils.data"):
        what = "a lambda" if "<lambda>" in failure.message else "something defined inside a function"
        yield (
            "Workers that are spawned, as on Windows and macOS, get the dataset, its transforms and the "
            f"collate_fn by pickling, and {what} cannot be pickled. "
            "Define it by name at the top level of a .py file, or pass num_workers=0."
        )


def _pandas_lookup(failure: Failure) -> Iterator[str]:
    frame = next((frame for frame in failure.frames if frame.library == "pandas"), None)
    row = next(iter(failure.error.args), None)
    if frame and is_a(row, int, numpy.integer) and failure.inside("torch.utils.data"):
        is_table = type_name(frame.receiver) == "DataFrame"
    elif found := _PANDAS_IN_A_WORKER.search(failure.message):
        is_table = found[1] == "frame" and "indexing.py" not in failure.message
        row = found[2]
    else:
        return
    if is_table:
        yield f"`[{row}]` on a DataFrame looks for a column of that name. For a row, use `.iloc[index]`."
    else:
        yield (
            f"pandas looks rows up by label, not by position, and no row has the label {row}: a split or a "
            "filter leaves gaps. Use `.iloc[index]`, or call `.reset_index(drop=True)` after the split."
        )

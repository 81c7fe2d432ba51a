"""What the exception hooks share. Needs no torch."""

import sys
from typing import TYPE_CHECKING

from torchdebug._util.text import plain_message, printable

if TYPE_CHECKING:
    from torchdebug.reports.error import ErrorReport


def report_if_relevant(error: BaseException) -> "ErrorReport | None":
    """None for an error that has nothing to do with torch."""
    if "torch.nn" not in sys.modules or "torch" not in sys.modules:  # The first outlives a failed import.
        return None
    from torchdebug.errors.relevance import involves_torch

    if not involves_torch(error):
        return None
    from torchdebug.errors.explain import explain

    return explain(error)


def apology(ours: Exception) -> str:
    """The one line that a user sees of an error in torchdebug's own explaining."""
    detail = plain_message(ours).partition("\n")[0]
    return printable(f"torchdebug could not explain this error fully ({type(ours).__name__}: {detail}).")

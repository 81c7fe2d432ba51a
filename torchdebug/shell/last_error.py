"""The last uncaught error or, once its frames are released, the `Remembered` record of it. Needs no torch."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchdebug.shell.session import Remembered

_RECORD = ("last_type", "last_value", "last_traceback", "last_exc")
_ATTRIBUTE = "_torchdebug_remembered"

# Releasing an error also removes it from `sys`, so this stands in for it until the next one.
_stand_in: "Remembered | None" = None


def last_error() -> "BaseException | Remembered | None":
    global _stand_in
    error = getattr(sys, "last_value", None)
    if not isinstance(error, BaseException):
        return _stand_in
    _stand_in = remembered_for(error)
    return _stand_in or error


def remembered_for(error: BaseException) -> "Remembered | None":
    remembered: Remembered | None = vars(error).get(_ATTRIBUTE)
    return remembered


def remember(error: BaseException, remembered: "Remembered") -> None:
    global _stand_in
    vars(error).setdefault(_ATTRIBUTE, remembered)
    _stand_in = remembered


def clear_record() -> None:
    """Remove `sys.last_value`, `sys.last_traceback` and the like."""
    for name in _RECORD:
        vars(sys).pop(name, None)


def forget() -> None:
    global _stand_in
    _stand_in = None


class SavedLastError:
    """A copy of `sys.last_value` and the like, to put back after a typing mistake has replaced them."""

    def __init__(self) -> None:
        self._saved = {name: vars(sys)[name] for name in _RECORD if name in vars(sys)}

    def restore(self) -> None:
        clear_record()
        vars(sys).update(self._saved)

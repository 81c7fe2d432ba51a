"""The one fence around torch's private APIs.

Each is looked up through `private`, under the name of the feature that needs it. A torch that lacks one
still imports: the feature asks `unavailable` and steps aside with that sentence.
This file imports no torch, as the extension needs `module_names` when it is loaded.
"""

import logging
from pkgutil import resolve_name
from typing import Any, NoReturn

from torchdebug._exceptions import UnavailableError

_missing: dict[str, str] = {}
_told: set[str] = set()


def private(path: str, feature: str) -> Any:
    """Return the object at `path` (`module:attribute`), or a function that raises `UnavailableError`."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        version = resolve_name("torch:__version__")
        sentence = f"{feature} is off: torch {version} has no {path.replace(':', '.')}."
        _missing.setdefault(feature, sentence)

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise UnavailableError(sentence)

    return refuse


def unavailable(feature: str) -> str | None:
    """Return the sentence that says why `feature` cannot work on this torch, or None if it can."""
    return _missing.get(feature)


def goes_without(feature: str, consequence: str) -> bool:
    """Whether `feature` is unavailable, for one that has no report to say so in. The log is told once."""
    if (sentence := unavailable(feature)) and feature not in _told:
        _told.add(feature)
        logging.getLogger("torchdebug").warning("%s %s", sentence, consequence)
    return sentence is not None

"""The one fence around torch's private APIs.

Each is looked up through `private`, under the name of the feature that needs it. A torch that lacks one
still imports: the feature asks `unavailable` and steps aside with that sentence.
"""

from pkgutil import resolve_name
from typing import Any, NoReturn

import torch

from torchdebug._exceptions import UnavailableError

_missing: dict[str, str] = {}


def private(path: str, feature: str) -> Any:
    """Return the object at `path` (`module:attribute`), or a function that raises `UnavailableError`."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        sentence = f"{feature} is off: torch {torch.__version__} has no {path.replace(':', '.')}."
        _missing.setdefault(feature, sentence)

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise UnavailableError(sentence)

    return refuse


def unavailable(feature: str) -> str | None:
    """Return the sentence that says why `feature` cannot work on this torch, or None if it can."""
    return _missing.get(feature)

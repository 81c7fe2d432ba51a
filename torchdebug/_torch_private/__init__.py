"""The only package that uses torch's private APIs.

Each is probed by one of the `private` functions, under the name of the feature that needs it.
A torch that lacks one still imports: the feature asks `unavailable`, and steps aside with that sentence.
The variables of torch's frames are not probed: code that reads one copes with its absence, and
tests/test_torch_frames.py checks their names on each supported torch.
This file imports no torch, as the extension needs `module_names` when it is loaded.
"""

import logging
from contextlib import suppress
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, NoReturn

from torchdebug._util.exceptions import UnavailableError

_missing: dict[str, str] = {}
_told: set[str] = set()


def private(path: str, feature: str) -> Any:
    """Return the object at `path` (`module:attribute`), or a function that raises `UnavailableError`."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        sentence = _turn_off(feature, path.replace(":", ".").rstrip("."))

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise UnavailableError(sentence)

    return refuse


def private_fields(instance: object, feature: str, *names: str) -> None:
    """Probe for attributes that only an instance has."""
    for name in names:
        if not hasattr(instance, name):
            _turn_off(feature, f"{getattr(instance, '__name__', type(instance).__name__)}.{name}")


def private_module(name: str, feature: str) -> None:
    """Probe for a module without importing it."""
    with suppress(ImportError):
        if find_spec(name) is not None:
            return
    _turn_off(feature, name)


def unavailable(feature: str) -> str | None:
    """Return the sentence that says why `feature` cannot work on this torch, or None if it can."""
    return _missing.get(feature)


def goes_without(feature: str, consequence: str) -> bool:
    """Return whether `feature` is unavailable, and log a warning with the consequence the first time."""
    sentence = unavailable(feature)
    if sentence and feature not in _told:
        _told.add(feature)
        logging.getLogger("torchdebug").warning("%s %s", sentence, consequence)
    return sentence is not None


def _turn_off(feature: str, lacking: str) -> str:
    sentence = f"{feature} is off: torch {resolve_name('torch:__version__')} has no {lacking}."
    _missing.setdefault(feature, sentence)
    return sentence

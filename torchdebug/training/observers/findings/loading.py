"""A `load_state_dict(strict=False)` that loads nothing.

A new head or an adapter leaves some keys unmatched, not all. Code may also try again under other names, or
offer one checkpoint to several modules, so this is certain only when training goes on. Libraries try keys for
reasons of their own, so the user's call must be about a state dict.
"""

import ast
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from torchdebug._introspect.source import place_of
from torchdebug._util.text import counted
from torchdebug.training.observers.findings.check import Check, Load, SampledBackward
from torchdebug.training.observers.findings.names import line_of, users_place

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "module")


class _Failure(NamedTuple):
    module: weakref.ref[nn.Module]
    keys: int
    """The hash of the checkpoint's keys."""
    message: str


class NothingLoaded(Check):
    kind = "nothing_loaded"

    def start(self) -> None:
        self._failures: list[_Failure] = []
        self._useful: set[int] = set()
        """The hashes of the keys of the checkpoints from which something has been loaded."""

    def state_loaded(self, load: Load) -> None:
        keys = hash(frozenset(load.state))
        if not load.missing or len(set(load.unexpected)) < len(load.state):
            self._useful.add(keys)
            self._failures = [each for each in self._failures if not _are_related(each.module(), load.module)]
            return
        place = users_place()
        call = None if place is None else place_of(place).node
        if place is not None and isinstance(call, ast.Call) and "state_dict" in ast.unparse(call.func):
            name = self.names.module(load.module)
            message = (
                f"`load_state_dict` ({line_of(place)}) loaded nothing into {name}, and `strict=False` hid "
                f"that. {_explanation(load)}"
            )
            self._failures.append(_Failure(weakref.ref(load.module), keys, message))
            self.wants_sampling = True

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        self._report_if_failed()

    def run_ended(self, error: BaseException | None) -> None:
        self._report_if_failed()

    def _report_if_failed(self) -> None:
        failures = [each for each in self._failures if each.keys not in self._useful]
        self._failures = []
        self.wants_sampling = False
        if failures:
            self.report(failures[0].message)


def _are_related(one: nn.Module | None, other: nn.Module) -> bool:
    """Return whether they have a module in common."""
    return one is not None and not set(map(id, one.modules())).isdisjoint(map(id, other.modules()))


def _explanation(load: Load) -> str:
    if not load.state:
        return "The state dict is empty: if it was filtered, none of its keys matched the model's."
    for key in _WRAPPERS:
        if isinstance(load.state.get(key), Mapping):
            return f"The weights are one level down in the checkpoint: pass its `[{key!r}]`."
    start = f"None of the checkpoint's {counted(len(load.state), 'key')} matches"
    if prefix := _prefix(load.unexpected, load.missing):
        return f"{start}, as they have the prefix `{prefix}`: strip it with `key.removeprefix({prefix!r})`."
    if prefix := _prefix(load.missing, load.unexpected):
        return f"{start}, as they lack the prefix `{prefix}`: add it, or load them into `{prefix[:-1]}`."
    return f"{start}: it has `{load.unexpected[0]}` where the model has `{load.missing[0]}`. Rename them."


def _prefix(longer: list[str], shorter: list[str]) -> str | None:
    """Return a prefix that turns most of the keys in `shorter` into keys in `longer`."""
    known = set(longer)
    for key in longer:
        if key.endswith(f".{shorter[0]}"):
            prefix = key.removesuffix(shorter[0])
            matches = [each for each in shorter if prefix + each in known]
            if len(matches) > min(len(longer), len(shorter)) / 2:
                return prefix
    return None

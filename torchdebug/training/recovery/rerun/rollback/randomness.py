"""Where every random generator stands."""

import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from torchdebug._torch_private.cuda import set_state_quietly

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class Randomness:
    """The global generators of torch, NumPy and Python, and any others given."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        self._restorers: list[Callable[[], object]] = [
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(np.random.set_state, np.random.get_state(legacy=False)),
            partial(random.setstate, random.getstate()),
        ]
        self._started: set[str] = set()
        self.add_started_devices()
        self._restorers += map(restorer_of, others)

    def add_started_devices(self) -> None:
        """Asking a device for its state would start it, so one that starts later is added then."""
        for kind in ("cuda", "xpu"):
            if kind not in self._started and (backend := getattr(torch, kind)).is_initialized():
                self._started.add(kind)
                self._restorers += map(restorer_of, backend.default_generators)
        if "mps" not in self._started and torch.backends.mps.is_available():
            self._started.add("mps")
            self._restorers.append(partial(torch.mps.set_rng_state, torch.mps.get_rng_state()))

    def restore(self) -> None:
        for restore in self._restorers:
            restore()


def restorer_of(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):  # It has no state.
        return lambda: None
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    # At offset 0 cuDNN's RNNs have yet to seed their dropout from it, and must do so again in a rerun.
    if isinstance(generator, torch.Generator) and generator.device.type == "cuda" and generator.get_offset():
        return partial(set_state_quietly, generator, generator.get_state())
    return partial(generator.set_state, generator.get_state())

"""Saves and restores the state of random generators."""

import pickle
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from torchdebug._torch_private.cuda import set_state_quietly

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class Randomness:
    """The state of the global generators of torch, NumPy and Python, and of any `others`."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        self._saved: list[tuple[Callable[[], Any], Callable[[Any], object], Any]] = []
        """For each generator: its getter, its setter and its state."""
        self._started_devices: set[str] = set()
        self._save(torch.get_rng_state, torch.set_rng_state)
        self._save(partial(np.random.get_state, legacy=False), np.random.set_state)
        self._save(random.getstate, random.setstate)
        self.add_started_devices()
        for generator in others:
            self.add(generator)

    def add(self, generator: Any) -> None:
        is_on_cuda = isinstance(generator, torch.Generator) and generator.device.type == "cuda"
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            self._save(lambda: bits.state, partial(setattr, bits, "state"))
        elif isinstance(generator, random.Random):
            if not isinstance(generator, random.SystemRandom):  # That one has no state.
                self._save(generator.getstate, generator.setstate)
        elif is_on_cuda and generator.get_offset():
            # At offset 0 cuDNN's RNNs have yet to seed their dropout from it, and must do so again.
            self._save(generator.get_state, partial(set_state_quietly, generator))
        else:
            self._save(generator.get_state, generator.set_state)

    def add_started_devices(self) -> None:
        """Asking a device for its state would start it, so one that starts later is added then."""
        for kind in ("cuda", "xpu"):
            backend = getattr(torch, kind)
            if kind not in self._started_devices and backend.is_initialized():
                self._started_devices.add(kind)
                for generator in backend.default_generators:
                    self.add(generator)
        if "mps" not in self._started_devices and torch.backends.mps.is_available():
            self._started_devices.add("mps")
            self._save(torch.mps.get_rng_state, torch.mps.set_rng_state)

    def restore(self) -> None:
        for _, set_state, state in reversed(self._saved):
            set_state(state)

    def checksums(self) -> list[bytes]:
        states = [get_state() for get_state, _, _ in self._saved]
        return [pickle.dumps(each.tolist() if torch.is_tensor(each) else each) for each in states]

    def _save(self, get_state: Callable[[], Any], set_state: Callable[[Any], object]) -> None:
        self._saved.append((get_state, set_state, get_state()))

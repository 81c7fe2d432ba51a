"""Starts and stops a run's `Ranks`, and shows it each model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from torchdebug.training.distributed.ranks import Ranks
from torchdebug.training.events import Actor


class Membership(Actor):
    def __init__(self, ranks: Ranks, known_models: Callable[[], list[nn.Module]]) -> None:
        self._ranks = ranks
        self._known_models = known_models
        self._is_running = False

    @contextmanager
    def around_run(self) -> Iterator[None]:
        try:
            self._start()
            yield
        finally:
            self._is_running = False
            self._ranks.stop()

    def model_found(self, model: nn.Module) -> None:
        if self._is_running:
            self._ranks.meet(model)

    def _start(self) -> None:
        """This is apart from `around_run`, whose variables would keep a model alive for the whole run."""
        self._is_running = True
        self._ranks.start()
        for model in self._known_models():
            self._ranks.meet(model)

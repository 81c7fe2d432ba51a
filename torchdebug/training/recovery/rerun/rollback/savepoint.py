"""The state at the start of a step, and going back to it.

Note [What a rollback restores]

- Whatever the step can reach by name is saved, or makes `why_not_restorable` refuse. It refuses because such
  an object is *reachable*, and never asks whether it has changed: that cannot be told for state kept in C.
- Large tensors are the exception. Their version counters tell of a write, so they are only watched.
- `roll_back` is called only if `why_not_restorable` yields nothing. It may be called after each attempt.
- A savepoint holds no output of an earlier step, so taking one does not raise the peak.
- Without a snapshot it has no copy of the weights, and is useless once an optimizer has begun to update them.

The global variables of installed libraries are not followed, apart from their random generators.
"""

import sys
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from torchdebug._torch_private import unavailable
from torchdebug._torch_private.sharing import ROLLBACK
from torchdebug.training.recovery.rerun.rollback.collector import StateCollector
from torchdebug.training.recovery.rerun.rollback.gradients import Gradients
from torchdebug.training.recovery.rerun.rollback.journal import MISSING, are_identical
from torchdebug.training.recovery.rerun.rollback.kinds import IMMUTABLE, is_users_module
from torchdebug.training.recovery.rerun.rollback.tensors import spell
from torchdebug.training.recovery.rerun.usage import Usage, reads_gradients_before_backward


class Savepoint(StateCollector):
    """Taken before a step runs. `usage` says which of the names in `namespace` it reads and assigns.

    Most steps that reach a DataLoader only ask for its length, and a dataset is slow to walk. So loaders are
    saved only with `saves_loaders`, and count against a rollback only if a batch was drawn.
    """

    def __init__(
        self, namespace: MutableMapping[str, Any], usage: Usage, *, snapshot: bool, saves_loaders: bool
    ) -> None:
        super().__init__(snapshot=snapshot)
        self._namespace = namespace
        self._usage = usage
        self._is_grad_enabled = torch.is_grad_enabled()
        self.add_variables(namespace, usage)
        self._outputs: dict[str, int] = {}
        """The id of the value in each variable that the step only assigns. Holding it would pin memory."""
        for name in usage.assigned - usage.read:
            value = namespace.get(name, MISSING)
            if type(value) in IMMUTABLE:
                self.journal.save_variable(namespace, name)
            else:
                self._outputs[name] = id(value)
        others = len(self.refusals)
        if saves_loaders:
            self.add_loaders()
        self._loader_refusals = self.refusals[others:]
        del self.refusals[others:]

    def why_not_restorable(self, *, has_drawn_batch: bool) -> Iterator[str]:
        """Yield the reasons why a rollback would not be exact."""
        if reason := unavailable(ROLLBACK):
            yield reason
        yield from self.refusals
        if has_drawn_batch:
            yield from self._loader_refusals
            for label, _ in self.loaders:
                yield f"the step may have drawn a batch from {spell(label)}"
        for label, bar in self.bars:
            # tqdm closes a bar when a loop over it ends. One that was disabled from the start has no clock.
            if vars(bar).get("disable") and "start_t" in vars(bar):
                yield f"the step may have drawn from the progress bar {spell(label)}"
        for name in sorted(self.imports & sys.modules.keys()):
            if id(sys.modules[name]) not in self.seen and is_users_module(name):
                yield f"the step was the first to import {name}; import it before the loop"
        yield from self.tensors.why_not_restorable()
        if self.snapshot:
            return
        yield from self.gradients.why_not_restorable()
        reads_early = reads_gradients_before_backward(self._usage, self.functions)
        if reads_early and self.gradients.has_lost_old_values():
            yield "the step reads the gradients of an earlier step; --snapshot step keeps a copy"

    def roll_back(self) -> None:
        for name, identity in self._outputs.items():
            if id(self._namespace.get(name, MISSING)) != identity:
                self._namespace.pop(name, None)
                self._outputs[name] = id(MISSING)
        if self.snapshot:
            self.gradients = Gradients()
        else:
            self.gradients.roll_back()
        torch.set_grad_enabled(self._is_grad_enabled)
        self.randomness.restore()
        self.journal.restore()
        self.tensors.restore()

    def watch_for_changes(self) -> Callable[[], bool]:
        """Return a function that tells whether anything that `roll_back` overwrites has changed since now."""

        def values() -> list[object]:
            return [*self.journal.current_values(), *map(self._namespace.get, self._outputs)]

        def checksums() -> list[object]:
            return [*self.tensors.checksums(), *self.randomness.checksums()]

        old_values = values()
        old_checksums = checksums()
        return lambda: not are_identical(values(), old_values) or checksums() != old_checksums

"""Runs the checks that look for findings, and chooses the backwards that they look at closely."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._torch_private import patches
from torchdebug._torch_private.loss_calls import LossCall, watching_losses
from torchdebug._torch_private.training import Backward, watching_drawn_batches
from torchdebug.reports.run import StepRecord
from torchdebug.training.events import Around, Call, Observer
from torchdebug.training.observers.findings.batch_norm import StaleBatchNorm
from torchdebug.training.observers.findings.broadcast import Broadcast
from torchdebug.training.observers.findings.causal_mask import NoCausalMask
from torchdebug.training.observers.findings.check import Check, Load, SampledBackward
from torchdebug.training.observers.findings.clearing import ClearedGradients, UnclearedGradients
from torchdebug.training.observers.findings.cross_entropy import DoubleActivation, IgnoredLabels
from torchdebug.training.observers.findings.detached import DetachedLoss, DetachedPart
from torchdebug.training.observers.findings.divergence import DivergingLoss, LargeUpdates
from torchdebug.training.observers.findings.inputs import BatchFirst, RawImages
from torchdebug.training.observers.findings.labels import PaddingInLoss, ShiftedTwice
from torchdebug.training.observers.findings.layer_health import (
    CollapsedOutput,
    DyingUnits,
    VanishingGradients,
)
from torchdebug.training.observers.findings.loading import NothingLoaded
from torchdebug.training.observers.findings.missing_backward import MissingBackward
from torchdebug.training.observers.findings.missing_step import MissingStep
from torchdebug.training.observers.findings.modes import EvalMode, TrainMode
from torchdebug.training.observers.findings.nonfinite import NonfiniteLoss, ScaleCollapse
from torchdebug.training.observers.findings.precision import (
    ClippedWhileScaled,
    Float16Adam,
    Float16Overflow,
    RoundedUpdates,
)
from torchdebug.training.observers.findings.softmax import NotLogProbabilities, SingleClass, SoftmaxOverBatch
from torchdebug.training.observers.findings.sorted_data import SortedData
from torchdebug.training.observers.findings.target_scale import TargetScale
from torchdebug.training.observers.findings.untrained_weights import UntrainedWeights
from torchdebug.training.observers.findings.workers import RepeatedBatches
from torchdebug.training.observers.findings.zero_gradients import ZeroGradients
from torchdebug.training.observers.findings.zero_learning_rate import ZeroLearningRate
from torchdebug.training.observers.isolation import survives
from torchdebug.training.observers.node_owners import NodeOwners
from torchdebug.training.observers.readback import Readback
from torchdebug.training.state import RunState
from torchdebug.training.state.steps import BACKWARD

KINDS: tuple[type[Check], ...] = (
    UnclearedGradients,
    ClearedGradients,
    MissingBackward,
    MissingStep,
    UntrainedWeights,
    ZeroLearningRate,
    DetachedLoss,
    DetachedPart,
    ZeroGradients,
    DoubleActivation,
    NotLogProbabilities,
    SoftmaxOverBatch,
    SingleClass,
    TargetScale,
    Broadcast,
    IgnoredLabels,
    ShiftedTwice,
    PaddingInLoss,
    NoCausalMask,
    SortedData,
    RepeatedBatches,
    NothingLoaded,
    StaleBatchNorm,
    EvalMode,
    TrainMode,
    RawImages,
    BatchFirst,
    Float16Adam,
    RoundedUpdates,
    ClippedWhileScaled,
    DivergingLoss,
    LargeUpdates,
    VanishingGradients,
    DyingUnits,
    CollapsedOutput,
    Float16Overflow,
    NonfiniteLoss,
    ScaleCollapse,
)

# The numbers of the backwards that are always sampled.
_SAMPLED = frozenset({0, 1, 2, *(4**power for power in range(2, 16))})
_MOST_CALLS = 20_000


class CheckRunner(Observer):
    """Passes events on to the checks. One that fails is dropped, and training goes on."""

    wants_submodules = True

    def __init__(self, state: RunState, readback: Readback) -> None:
        self._steps = state.steps
        self._log = state.log
        self._readback = readback
        self._layers = state.layers
        self._last_sample = 0
        """The step of the latest sample of the layers that the checks have seen."""
        self._checks = [kind(state, readback) for kind in KINDS]
        self._listeners: dict[str, list[Check]] = {}
        self._owners: NodeOwners[weakref.ref[nn.Module]] = NodeOwners()
        self._sampled: SampledBackward | None = None
        self._thread: int | None = None

    @contextmanager
    def around_run(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        try:
            with (
                watching_losses(self._loss_called),
                watching_drawn_batches(self._batch_drawn),
                patches.LOAD_STATE_DICT.wrapped(self._load_state_dict),
            ):
                yield
        finally:
            self._release_graph()
            for check in self._checks:
                check.close()

    def around_call(self, call: Call) -> Around:
        if call.is_outermost:
            self._tell("called", call)
        if not (self.wants_submodules and call.is_training and len(self._owners.calls) < _MOST_CALLS):
            return None
        self._tell("layer_called", call)
        return self._owners.running(weakref.ref(call.module))

    def before_backward(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        self._tell("before_backward", backward)
        if self.wants_submodules:
            survives(self._log, "Reading a graph", self._read_graph, backward)
        if self._sampled is not None:
            self._tell("before_sampled_backward", self._sampled)

    def around_backward(self, backward: Backward, *, is_nested: bool) -> Around:
        if self._sampled is None or is_nested:
            return None
        return self._releasing_graph_on_failure()

    def after_backward(self, backward: Backward) -> None:
        if self._sampled is not None:
            self._tell("after_sampled_backward", self._sampled)
        self._release_graph()
        self._tell("after_backward", backward)
        self._plan(self._steps.backwards + 1)

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        self._tell("before_zero_grad", optimizer)

    def gradients_measured(self, gradients: Sequence[Tensor], norm: Tensor) -> None:
        self._tell("gradients_measured", gradients, norm)

    def gradients_unscaled(self, scaler: GradScaler) -> None:
        self._tell("gradients_unscaled", scaler)

    def before_scaled_step(self, scaler: GradScaler) -> None:
        self._tell("before_scaled_step", scaler)

    def before_update(self, optimizer: Optimizer) -> None:
        self._tell("before_update", optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._tell("after_update", optimizer)

    def step_ended(self, record: StepRecord) -> None:
        self._tell("step_ended", record)
        self._tell_of_layers()

    def rewound(self) -> None:
        self._tell("rewound")
        self._last_sample = min(self._last_sample, self._steps.count)
        self._plan(self._steps.backwards)

    def forked(self) -> None:
        self._thread = None

    def run_ended(self, error: BaseException | None) -> None:
        survives(self._log, "Reading the last figures", self._readback.finish)
        self._tell_of_layers()
        self._tell("run_ended", error)

    def report_fields(self) -> dict[str, Any]:
        return {"findings": tuple(self._log.findings), "is_checked": self._steps.backwards > 0}

    def _loss_called(self, call: LossCall) -> None:
        is_training = torch.is_grad_enabled() and call.prediction.requires_grad
        # In backward, `torch.utils.checkpoint` is only computing a loss again.
        if is_training and self._is_ours() and self._steps.phase != BACKWARD:
            self._tell("loss_called", call)

    def _batch_drawn(self, iterator: object, batch: object) -> None:
        if self._is_ours():
            self._tell("batch_drawn", iterator, batch)

    def _load_state_dict(self, load: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        keys = load(module, *args, **kwargs)
        state = args[0] if args else kwargs.get("state_dict")
        if self._is_ours() and isinstance(state, Mapping) and hasattr(keys, "missing_keys"):
            self._tell("state_loaded", Load(module, state, keys.missing_keys, keys.unexpected_keys))
        return keys

    def _is_ours(self) -> bool:
        return threading.get_ident() == self._thread

    @contextmanager
    def _releasing_graph_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._release_graph()
            raise

    def _release_graph(self) -> None:
        """Remove the checks' hooks, and let go of the graph."""
        if self._sampled is not None:
            self._sampled.hooks.close()
            self._sampled = None

    def _read_graph(self, backward: Backward) -> None:
        self._sampled = SampledBackward(backward, self._owners)

    def _plan(self, number: int) -> None:
        """Decide whether the coming backward, and the forward before it, are sampled."""
        self._owners = NodeOwners()
        self.wants_submodules = number in _SAMPLED or any(
            check.wants_sampling and not check.is_done for check in self._checks
        )

    def _tell_of_layers(self) -> None:
        samples = self._layers.samples
        for count, sample in enumerate(samples, 1):
            if sample.step > self._last_sample:
                self._last_sample = sample.step
                self._tell("layers_sampled", samples[:count])

    def _tell(self, event: str, *args: object) -> None:
        """Send an event to the checks that override it, and publish what they find."""
        if event not in self._listeners:
            self._listeners[event] = [
                check for check in self._checks if getattr(type(check), event) is not getattr(Check, event)
            ]
        for check in self._listeners[event]:
            if check.is_done:
                continue
            if not survives(self._log, f"The check {check.kind}", getattr(check, event), *args):
                check.is_done = True
            if check.finding is not None:
                self._log.find(check.finding)

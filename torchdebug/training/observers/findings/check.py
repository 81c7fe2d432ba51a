"""What every kind of finding is built on."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchdebug._torch_private.training import Backward, is_batch_norm
from torchdebug.reports.finding import Finding
from torchdebug.reports.run import StepRecord
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.names import Names
from torchdebug.training.observers.findings.sample import SampledBackward
from torchdebug.training.observers.readback import Readback, is_readable
from torchdebug.training.state import RunState
from torchdebug.training.state.models import parameters_of

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class Check:
    """Looks for one kind of fault, until it is done.

    Override the events below that you need. They run with gradients off and hidden from dispatch modes. A
    check keeps nothing of the user's alive, and waits for the device only in the first steps, in a sampled
    backward, or on a suspicion.
    """

    kind: str

    def __init__(self, state: RunState, readback: Readback, findings: Mapping[str, Finding]) -> None:
        self.state = state
        self.steps = state.steps
        self.names = Names(state)
        self.readback = readback
        self.findings = findings
        self.finding: Finding | None = None
        self.is_done = False
        self.wants_sample = False
        """Set it to have the next backward sampled too."""
        self.start()

    def start(self) -> None:
        """Set up the check's own state."""

    def called(self, call: Call) -> None:
        """An outermost module is about to run."""

    def layer_called(self, call: Call) -> None:
        """A module at any depth is about to run, in the forward of a sampled backward."""

    def before_backward(self, backward: Backward) -> None:
        """A backward that accumulates gradients is about to run."""

    def before_sample(self, sample: SampledBackward) -> None:
        """A sampled backward is about to run."""

    def after_sample(self, sample: SampledBackward) -> None:
        """It has run without an error."""

    def after_backward(self, backward: Backward) -> None:
        """Gradients have been accumulated."""

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        """The optimizer is about to clear its gradients. This does not come for `model.zero_grad()`."""

    def before_scaled_step(self, scaler: GradScaler) -> None:
        """An enabled GradScaler is about to step an optimizer, or to skip it."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The optimizer has been asked to step, and has written nothing."""

    def after_update(self, optimizer: Optimizer) -> None:
        """The update is complete."""

    def step_ended(self, record: StepRecord) -> None:
        """A training step is over."""

    def rewound(self) -> None:
        """A step or an epoch is about to run again."""

    def run_ended(self, error: BaseException | None) -> None:
        """The last step has ended."""

    def close(self) -> None:
        """Undo any patch. This comes however the run ended."""

    def report(self, message: str, step: int | None = None) -> None:
        step = step or max(1, self.steps.count + self.steps.is_open)
        self.finding = Finding(self.kind, step, message[0].upper() + message[1:])
        self.is_done = True


def has_nonzero_gradient(weight: Tensor) -> bool:
    """This waits for the device. A gradient that cannot be read is taken to be non-zero."""
    return weight.grad is not None and (not is_readable(weight.grad) or bool(weight.grad.any()))


def fingerprint(tensor: Tensor | None) -> float | None:
    """Return a number that changes when the tensor does, even through `.data`. This waits for the device."""
    if not is_readable(tensor):
        return None
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))


def weight_with_id(optimizer: Optimizer | None, identity: int) -> Tensor | None:
    """Checks know a weight by its id, since `swap_tensors` refuses a tensor that has a weak reference."""
    weights = [] if optimizer is None else parameters_of(optimizer)
    return next((each for each in reversed(weights) if id(each) == identity), None)


def mode_effects(model: nn.Module, *, training: bool) -> list[str]:
    """Return which of "dropout" and "BatchNorm" the model has in that mode. Other layers ignore the mode."""
    layers = [each for each in model.modules() if each.training == training]
    effects = {
        "dropout": any(isinstance(each, _DROPOUTS) and each.p > 0 for each in layers),
        "BatchNorm": any(is_batch_norm(each) and each.track_running_stats for each in layers),
    }
    return [name for name, is_present in effects.items() if is_present]

"""The base class of every kind of finding, and what it is shown of a backward.

A few backwards are *sampled*: the first three, ever rarer ones, and any that a check asks for. Only for those
do the checks see each layer's call and the whole graph, which would slow down every step.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.autograd.graph import Node
from torch.optim import Optimizer

from torchdebug._torch_private.dispatch import unobserved
from torchdebug._torch_private.graph import number_of, roots_of, walk
from torchdebug._torch_private.loss_calls import LossCall
from torchdebug._torch_private.training import Backward
from torchdebug.reports.finding import Finding
from torchdebug.reports.run import StepRecord
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.graph import operation, weights_in
from torchdebug.training.observers.findings.names import Names
from torchdebug.training.observers.node_owners import NodeOwners
from torchdebug.training.observers.readback import Readback
from torchdebug.training.state import RunState
from torchdebug.training.state.layers import LayerSample
from torchdebug.training.state.models import parameters_of
from torchdebug.watched.readable import is_readable


class Load(NamedTuple):
    """A call of `load_state_dict`, and the keys that it could not match."""

    module: nn.Module
    state: Mapping[str, Any]
    missing: list[str]
    unexpected: list[str]


class SampledBackward:
    """The graph of one backward, and the calls that made it. Keeping it would keep the graph alive."""

    def __init__(self, backward: Backward, owners: NodeOwners[weakref.ref[nn.Module]]) -> None:
        self.losses = backward.losses
        self.owners = owners
        self.hooks = ExitStack()
        self.nodes = list(walk(roots_of(backward.roots)))
        """Those nearest to the loss come first, here and in `weights`."""
        self.weights = list(weights_in(self.nodes))
        self.blocked: set[Node] = set()
        """The watched nodes that were given a gradient, and passed on only zeros."""

    def watch(self, node: Node) -> None:
        """Add the node to `blocked` if it passes on only zeros when backward reaches it."""

        def compare(results: Any, given: Any) -> None:
            with suppress(RuntimeError), unobserved():  # An error here would fail the user's backward.
                can_tell = is_readable(results[0]) and is_readable(given[0])
                if can_tell and not results[0].any() and given[0].any():
                    self.blocked.add(node)

        self.hooks.enter_context(node.register_hook(compare))

    def on_gradient(self, node: Node, read: Callable[[Tensor], None]) -> None:
        """Pass `read` the gradient of the node's first operand, when backward has computed it."""

        def hook(results: Any, given: Any) -> None:
            with suppress(RuntimeError), unobserved():  # An error here would fail the user's backward.
                if is_readable(results[0]):
                    read(results[0])

        self.hooks.enter_context(node.register_hook(hook))

    def modules(self) -> list[nn.Module]:
        """Return the modules that the forward called, in order."""
        called = [call.owner() for call in self.owners.calls]
        return [module for module in called if module is not None]

    def module_of(self, node: Node) -> nn.Module | None:
        """Return the innermost module whose call made `node`."""
        owner = self.owners.owner_of(number_of(node))
        return None if owner is None else owner()

    def describe(self, node: Node, names: Names) -> str:
        """Return the subject of a sentence about the activation function that made `node`."""
        activation = operation(node)
        function = activation.replace("Log", "log_").lower()
        module = self.module_of(node)
        if module is None:
            return f"A `{function}` after the model"
        if type(module).__name__ == activation:
            return names.module(module)
        return f"The `{function}` in {names.module(module)}"


class Check:
    """Looks for one kind of fault, until it is done.

    Override the events below that you need. They run with gradients off and hidden from dispatch modes. A
    check keeps nothing of the user's alive, and waits for the device only in the first steps, in a sampled
    backward, or on a suspicion.
    """

    kind: str

    def __init__(self, state: RunState, readback: Readback) -> None:
        self.state = state
        self.steps = state.steps
        self.names = Names(state)
        self.readback = readback
        self.finding: Finding | None = None
        self.is_done = False
        self.wants_sampling = False
        """Set it to have the next backward sampled too."""
        self.start()

    def start(self) -> None:
        """Set up the check's own state."""

    def called(self, call: Call) -> None:
        """An outermost module is about to run."""

    def layer_called(self, call: Call) -> None:
        """A module at any depth is about to run, in the forward of a sampled backward."""

    def loss_called(self, call: LossCall) -> None:
        """One of torch's losses is about to run, on a prediction with a graph. This comes in every step."""

    def batch_drawn(self, iterator: object, batch: object) -> None:
        """A DataLoader's iterator has given a batch."""

    def state_loaded(self, load: Load) -> None:
        """A module's `load_state_dict` has returned."""

    def before_backward(self, backward: Backward) -> None:
        """A backward that accumulates gradients is about to run."""

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        """A sampled backward is about to run."""

    def after_sampled_backward(self, sampled: SampledBackward) -> None:
        """A sampled backward has run without an error."""

    def after_backward(self, backward: Backward) -> None:
        """Gradients have been accumulated."""

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        """The optimizer is about to clear its gradients. This does not come for `model.zero_grad()`."""

    def gradients_measured(self, gradients: Sequence[Tensor], norm: Tensor) -> None:
        """`clip_grad_norm_` has computed their 2-norm, and is about to clip them."""

    def gradients_unscaled(self, scaler: GradScaler) -> None:
        """An enabled GradScaler is about to unscale."""

    def before_scaled_step(self, scaler: GradScaler) -> None:
        """An enabled GradScaler is about to step an optimizer, or to skip it."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The optimizer has been asked to step, and has written nothing."""

    def after_update(self, optimizer: Optimizer) -> None:
        """The update is complete."""

    def step_ended(self, record: StepRecord) -> None:
        """A training step is over."""

    def layers_sampled(self, samples: Sequence[LayerSample]) -> None:
        """The layers' statistics of another step have arrived. They are the last of `samples`."""

    def rewound(self) -> None:
        """A step or an epoch is about to run again."""

    def run_ended(self, error: BaseException | None) -> None:
        """The last step has ended."""

    def close(self) -> None:
        """Undo any patch. This comes however the run ended."""

    def has_found(self, *kinds: str) -> bool:
        """Return whether the run has a finding of one of these kinds."""
        return any(finding.kind in kinds for finding in self.state.log.findings)

    def report(self, message: str, step: int | None = None) -> None:
        """Make the check's one finding, by default for the step that is under way."""
        current = self.steps.count + 1 if self.steps.is_open else max(1, self.steps.count)
        self.finding = Finding(self.kind, step or current, message[0].upper() + message[1:])
        self.is_done = True


def has_nonzero_gradient(weight: Tensor) -> bool:
    """A gradient that cannot be read counts as non-zero. This waits for the device."""
    return weight.grad is not None and (not is_readable(weight.grad) or bool(weight.grad.any()))


def fingerprint(tensor: Tensor | None) -> float | None:
    """Return a number that changes when the tensor does, even through `.data`. This waits for the device."""
    if not is_readable(tensor):
        return None
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))


class WeightRef:
    """Finds an optimizer's weight by its id, as `swap_tensors` refuses a tensor with a weak reference."""

    def __init__(self, optimizer: Optimizer, weight_id: int) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._id = weight_id

    def get(self) -> Tensor | None:
        optimizer = self._optimizer()
        weights = [] if optimizer is None else parameters_of(optimizer)
        return next((each for each in reversed(weights) if id(each) == self._id), None)

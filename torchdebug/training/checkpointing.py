"""Decides which module calls run inside a checkpoint scope, and when the loss is computed by chunks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._introspect.module_paths import module_table
from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.compiler import is_compiled, transparent
from torchdebug._torch_private.distributed import is_sharded
from torchdebug._torch_private.patches import NUMPY
from torchdebug._torch_private.training import Backward
from torchdebug._torch_private.transforms import is_observed, is_transformed
from torchdebug.logits import patches
from torchdebug.recompute.benefit import Benefit
from torchdebug.recompute.hooks import why_unavailable, without_packing
from torchdebug.recompute.kept import any_inputs, protect, protect_all
from torchdebug.recompute.planner import CallShape, Planner
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.saved import plain_storage, unpack
from torchdebug.recompute.scope import InputGuard, open_scope
from torchdebug.reports.run import StepRecord
from torchdebug.training.events import Actor, Around, Call
from torchdebug.training.state import RunState
from torchdebug.training.state.models import is_plain_layer, parameters_of

_DEEPEST = 4
_COMPILED = "Compiled or scripted modules run untouched, with no checkpointing."
_NO_SCOPE = (
    "Checkpointing needs a call of a module that has children or a forward of its own: "
    "call model(x), and not model.forward(x) or single layers."
)
_OBSERVED = "Steps under a dispatch mode of yours, such as FlopCounterMode, were not checkpointed."
_THREADS = (
    "Forward ran on other threads, as under DataParallel, where nothing is checkpointed. "
    "Use DistributedDataParallel, or one GPU (CUDA_VISIBLE_DEVICES=0)."
)
_CUSTOM_FUNCTIONS = (
    "The model's linear layers run inside a custom autograd Function, as in QLoRA. Their results cannot be "
    "recomputed, so checkpointing saves less than the model's own gradient checkpointing would."
)
_LEAST_HIDDEN_LAYERS = 4
_OWN_CHECKPOINTING = "The model's own gradient checkpointing is on, which leaves little for ours to save."
_LITTLE = 0.05  # As a share of the peak.
_SEVERAL_DEVICES = "--checkpoint fit plans for one device and the model is on several, so it acted as all."


class Checkpointing(Actor):
    """Owns the checkpoint mode, which starts as `--checkpoint` says, and opens scopes around module calls.

    A scope opens around the outermost training call or, with `--modules`, around the calls that it selects.
    """

    def __init__(self, state: RunState) -> None:
        self.mode: str = state.options.checkpoint
        self.spared = 0
        """The most bytes of activations that a step did not store."""
        self.spared_by_scopes = 0
        self.spared_by_loss = 0
        """The bytes that scopes, and computing the loss by chunks, each spared in the latest backward."""
        self.logits: patches.LogitsSize | None = None
        """The size of the latest backward's logits, if their loss goes by chunks once they are large."""
        self.could_open = False
        """Whether any call so far has been of a module that suits a scope."""
        self.wants_submodules = bool(state.options.modules)
        self._state = state
        self._monitor = state.monitor
        self._note = state.log.note
        self._planner = Planner(state.monitor.allocated, state.monitor.budget, state.monitor.expand_segments)
        self._all = Benefit(lambda: state.monitor.meter.read())
        if state.options.modules:
            self._all.settle()
        self._logits = patches.LogitsPatches(self._chunks_loss, unpack, self._note)
        self._guard = InputGuard()
        self._refusals = module_table()
        self._aside_after = 0
        self._was_cautious = False
        self._in_call = False
        self._in_scope = False
        self._has_refused = False
        self._has_own_checkpointing = False
        self._has_chunked = False
        self._has_checked_globs = False

    def why_not_more(self) -> str:
        """Return why no more memory can be saved, or "" if `checkpoint_everything` would save some."""
        if self.mode == "off":
            return "--checkpoint is off"
        if not self.could_open:
            return "no module suits it"
        return "it is all on" if self.mode == "all" and not self._all.is_aside else ""

    @property
    def always_recomputes(self) -> bool:
        return self.mode == "all" and not self._all.is_aside and self.spared > 0

    @property
    def has_stepped_aside(self) -> bool:
        """Whether scopes have turned out not to lower the peak."""
        return self._all.is_aside

    @property
    def spared_in_evaluation(self) -> int:
        """The most bytes that computing a loss by chunks has spared with gradients off."""
        return self._logits.spared_without_gradient

    def checkpoint_everything(self) -> None:
        """Save as much memory as possible for the rest of the run, whatever the time that it costs."""
        self.mode = "all"
        self._all.settle()

    @contextmanager
    def around_run(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._guard.stop)
            if self.mode != "off" or self._state.options.compare:
                if reason := patches.why_unavailable():
                    self._note(reason)
                else:
                    stack.enter_context(self._logits.installed())
                    stack.enter_context(NUMPY.wrapped(self._numpy))
            yield

    def device_selected(self, *, has_changed: bool) -> None:
        if self.mode == "fit" and self._monitor.further:
            self.mode = "all"
            self._note(_SEVERAL_DEVICES)
        elif self.mode == "fit" and self._monitor.limit:
            # Later is too late: gradients and optimizer state would settle in the first step's segments.
            self._monitor.expand_segments()

    @contextmanager
    def around_call(self, call: Call) -> Iterator[None]:
        path = self._state.models.path_of(call.module)
        is_chosen = path is not None and path.is_selected
        with ExitStack() as stack:
            if call.is_outermost:
                stack.callback(setattr, self, "_in_call", False)
                stack.callback(self._guard_inputs)
                self._in_call = True
            is_wanted = is_chosen or (call.is_outermost and not self.wants_submodules)
            if call.is_training and is_wanted and not self._in_scope:
                stack.callback(setattr, self, "_in_scope", False)
                self._in_scope = True
                stack.enter_context(self._scope(call, is_chosen))
            yield

    def before_backward(self, backward: Backward) -> None:
        self._guard.stop()
        self._logits.end_forward()
        self._all.before_backward()
        if backward.accumulates and not self._has_checked_globs:
            self._has_checked_globs = True
            self._state.models.check_globs()

    @contextmanager
    def around_backward(self, backward: Backward, *, is_nested: bool) -> Iterator[None]:
        yield
        if not is_nested:  # Another graph may be waiting for its backward, and the logits may live on.
            self._guard_inputs()
            self._logits.end_backward()

    def after_backward(self, backward: Backward) -> None:
        if self.mode == "fit" and self._monitor.is_exact:
            self._planner.learn(self._monitor.meter.read().peak, self._logits.spared)
        spared = self._all.spared + self._planner.spared
        self.spared_by_scopes = spared
        self.spared_by_loss = self._logits.spared
        self.logits = self._logits.largest
        is_cautious = self.mode == "fit" and not self._state.steps.count
        if self._was_cautious and not is_cautious:
            self.spared = 0  # Fit's first step recomputes more than later ones, so discard its figure.
        self.spared = max(self.spared, spared)
        self._was_cautious = is_cautious
        if self.mode != "off" and self._state.models.runs_on_threads:
            self._note(_THREADS, in_error=True)
        self._has_chunked |= self._logits.spared > 0
        if self._hidden_layers() >= _LEAST_HIDDEN_LAYERS and not self._has_own_checkpointing:
            self._note(_CUSTOM_FUNCTIONS, in_error=True)
        self._forget_pass()

    def step_ended(self, record: StepRecord) -> None:
        was_aside = self._all.is_aside
        self._all.step_ended(record.peak, record.allocated, self._monitor.obtainable)
        if self._all.is_aside and not was_aside:
            self._aside_after = record.step

    def update_started(self, optimizer: Optimizer) -> None:
        if self._guard.is_active or not any_inputs():
            return
        for parameter in parameters_of(optimizer):
            if (storage := plain_storage(parameter)) is not None:
                protect(storage, unless_saved=True)

    def data_taken(self, tensor: Tensor, data: Tensor) -> None:
        is_watched = self._in_call or self._guard.is_active
        if any_inputs() and not is_watched and (storage := plain_storage(tensor)) is not None:
            protect(storage)

    def around_suspension(self) -> Around:
        # No write is seen meanwhile. If memory is short, backward refuses an input that has changed.
        if any_inputs():
            free = self._monitor.obtainable() - self._monitor.allocated()
            protect_all(room=free // 2 - self._all.spared - self._planner.spared)
        return without_packing()

    def forked(self) -> None:
        self._guard.stop()

    def rewound(self) -> None:
        self._logits.end_forward()
        self._all.forget_step()
        self._forget_pass()

    def run_ended(self, error: BaseException | None) -> None:
        state = self._state
        models = list(self._state.models.trained().values())
        is_one_layer = len(models) == 1 and is_plain_layer(models[0])  # It has nothing to recompute.
        is_expected = state.options.checkpoint == "all" and state.steps.count and not is_one_layer
        if is_expected and not (self.could_open or self._has_refused):
            self._note(_NO_SCOPE)
        saves_little = not self._has_chunked and self.spared <= _LITTLE * self._monitor.peak
        if self._has_own_checkpointing and saves_little:
            self._note(_OWN_CHECKPOINTING)
        elif self._all.is_aside:
            self._note(_stepped_aside(self._aside_after, self._all.least_gain))

    def report_fields(self) -> dict[str, Any]:
        return {"spared": self.spared}

    @transparent
    def _numpy(self, original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """What NumPy writes cannot be seen, so nothing may rely on a tensor once it has the address."""
        if not is_transformed() and tensor.is_cpu and (storage := plain_storage(tensor)) is not None:
            protect(storage)
            self._logits.protect(storage)
        return original(tensor, *args, **kwargs)

    def _forget_pass(self) -> None:
        self._planner.forget_pass()
        self._all.spared = 0
        self._planner.spared = 0
        self._logits.spared = 0
        self._logits.largest = None
        self._all.hidden_products.clear()
        self._planner.hidden_products.clear()

    def _hidden_layers(self) -> int:
        """Count the custom Functions that made one product. A chunked loss or a whole block makes several."""
        products = self._all.hidden_products + self._planner.hidden_products
        return list(products.values()).count(1)

    def _chunks_loss(self) -> bool:
        return self.mode == "all" or (self.mode == "fit" and self._planner.chunks_loss)

    def _scope(self, call: Call, is_chosen: bool) -> AbstractContextManager[None]:
        """Return a checkpoint scope for this call if the mode wants one, and otherwise an empty context."""
        module = call.module
        if self.mode == "off" or not self._suits(module, is_chosen):
            return nullcontext()
        self.could_open = True
        # No scope would open, and the step would pass for one in which scopes had gained nothing.
        if is_observed():
            self._note(_OBSERVED)
            return nullcontext()
        inputs = list(tensors_in((call.args, call.kwargs), _DEEPEST))
        if self.mode == "all":
            if not self._all.wants_scope(id(module), sum(each.numel() for each in inputs)):
                return nullcontext()
            if self._all.is_measuring:
                self._monitor.measure()
            return self._open(self._all)
        weights = (each for each in module.parameters() if each.requires_grad)
        has_gradients = getattr(next(weights, None), "grad", None) is not None
        kind = CallShape((id(module), has_gradients), tuple(size for each in inputs for size in _sizes(each)))
        if not self._planner.wants_scope(kind, lambda: _gradients_to_come(module)):
            return nullcontext()
        self._monitor.keep_counting()
        if self._planner.is_learning:
            self._monitor.measure()
        return self._open(self._planner)

    @contextmanager
    def _open(self, policy: Policy) -> Iterator[None]:
        self._guard.stop()  # The scope sees writes itself.
        with open_scope(policy):
            yield
        self._guard_inputs()

    def _guard_inputs(self) -> None:
        """Watch for writes while any graph is waiting to recompute from tensors that could change."""
        if self.could_open and any_inputs():
            self._guard.start()
        else:
            self._guard.stop()

    def _suits(self, module: nn.Module, is_chosen: bool) -> bool:
        """Return whether a scope may open around `module`. The first time, note what is in the way."""
        if not is_chosen and is_plain_layer(module):
            return False
        if module not in self._refusals:
            refusal = _refusal(module)
            self._refusals[module] = refusal
            if refusal is not None:
                self._has_refused = True
                self._note(refusal)
                return False
            if any(map(is_compiled, module.modules())):
                self._note(_COMPILED)
            self._has_own_checkpointing |= _has_own_checkpointing(module)
        return self._refusals[module] is None


def _stepped_aside(step: int, least_gain: str) -> str:
    return (
        f"Recomputing lowered the peak of step {step} by less than {least_gain}, so it is off until the "
        "inputs grow; --modules forces it."
    )


def _refusal(module: nn.Module) -> str | None:
    if is_compiled(module):
        return _COMPILED
    if is_sharded(module):
        return "Sharded models run untouched, with no checkpointing: their weights are gone by backward."
    return why_unavailable()


def _has_own_checkpointing(module: nn.Module) -> bool:
    return any(vars(each).get("gradient_checkpointing") is True for each in module.modules())


def _gradients_to_come(module: nn.Module) -> int:
    """Return the bytes of the gradients that the next backward will allocate."""
    return sum(each.nbytes for each in module.parameters() if each.requires_grad and each.grad is None)


def _sizes(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)

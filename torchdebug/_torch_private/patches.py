"""The table of everything that torchdebug changes in torch.

Every change is made through a row of the table. That is what lets `lifted` undo them all for a while, and
lets the tests check that none is left behind. Whoever applies a row probes the private names in it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any

import torch

from torchdebug._util.patching import patched, wrapped

Change = Callable[[], AbstractContextManager[object]]
"""Returns a context manager that changes torch, and undoes that on exit. It may be called many times."""

TABLE: "list[Patch]" = []


class Patch:
    """One thing in torch that we change. `read` returns its present state."""

    def __init__(self, name: str, read: Callable[[], object], can_lift: Callable[[], bool] | None = None):
        self.name = name
        self.read = read
        self.can_lift = can_lift or (lambda: True)
        TABLE.append(self)

    @contextmanager
    def applied(self, change: Change) -> Iterator[None]:
        """Keep `change` in effect for the block, except inside `lifted`."""
        application = _Application(self, change)
        try:
            _applications[application] = None
            application.make()
            yield
        finally:
            _applications.pop(application, None)
            application.undo()


class Attribute(Patch):
    """An attribute of one of torch's classes or modules. `owner` is a path such as `torch.nn:Module`."""

    def __init__(self, owner: str, attribute: str) -> None:
        super().__init__(f"{owner}.{attribute}", lambda: vars(self.owner).get(attribute))
        self._owner = owner
        self._attribute = attribute

    @property
    def owner(self) -> Any:
        return resolve_name(self._owner)

    def current(self) -> Any:
        """Return the attribute as it is now, or None if this torch has none."""
        return getattr(self.owner, self._attribute, None)

    def wrapped(self, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        """Inside the block, a call of the attribute becomes `wrapper(original, ...)`."""
        return self.applied(lambda: wrapped(self.owner, self._attribute, wrapper))

    def replaced(self, replace: Callable[[Any], object]) -> AbstractContextManager[None]:
        """Inside the block, the attribute is `replace(original)`."""
        return self.applied(lambda: patched(self.owner, self._attribute, replace(self.current())))


class _Application:
    def __init__(self, patch: Patch, change: Change) -> None:
        self.patch = patch
        self.is_in_effect = False
        self._change = change
        self._undo = ExitStack()

    def make(self) -> None:
        self._undo.enter_context(self._change())
        self.is_in_effect = True

    def undo(self) -> None:
        self.is_in_effect = False
        self._undo.close()


_applications: dict[_Application, None] = {}
"""Those whose block is running, oldest first."""


@contextmanager
def lifted() -> Iterator[None]:
    """Undo every change for the block, and then make them again."""
    applications = [each for each in _applications if each.is_in_effect and each.patch.can_lift()]
    try:
        for application in reversed(applications):
            application.undo()
        yield
    finally:
        for application in applications:
            if application in _applications and not application.is_in_effect:
                application.make()


def state() -> dict[str, object]:
    """Return the present state of each row, by its name."""
    return {patch.name: patch.read() for patch in TABLE}


def _optimizer_hooks() -> tuple[int, int]:
    tables = vars(resolve_name("torch.optim.optimizer"))
    before = tables.get("_global_optimizer_pre_hooks", ())
    after = tables.get("_global_optimizer_post_hooks", ())
    return len(before), len(after)


def _scriptable_cross_entropies() -> int:
    operator = torch.ops.aten.cross_entropy_loss  # Torch adds an entry of its own when this is first named.
    return list(torch.jit._builtins._get_builtin_table().values()).count(str(operator).replace(".", "::"))


def _has_matmul_kernel() -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::matmul", "PythonTLSSnapshot")


# Seeing training happen.
MODULE_CALL = Attribute("torch.nn:Module", "_call_impl")
ENGINE = Attribute("torch.autograd", "_engine_run_backward")
ZERO_GRAD = Attribute("torch.optim:Optimizer", "zero_grad")
SCALER_SCALE = Attribute("torch.amp:GradScaler", "scale")
SCALER_UNSCALE = Attribute("torch.amp:GradScaler", "unscale_")
SCALER_STEP = Attribute("torch.amp:GradScaler", "step")
TOTAL_NORM = Attribute("torch.nn.utils.clip_grad", "_get_total_norm")
NEXT_BATCH = Attribute("torch.utils.data.dataloader:_BaseDataLoaderIter", "__next__")
NEXT_INDEX = Attribute("torch.utils.data.dataloader:_BaseDataLoaderIter", "_next_index")
COLLECTIVES = Patch("collectives", lambda: torch._C._dispatch_dump("c10d::allreduce_"))
# Torch may be part-way through its table of hooks, and fails if that changes before it reaches the last one.
# So beside another library's hooks ours stay, and do nothing.
OPTIMIZER_HOOKS = Patch("optimizer hooks", _optimizer_hooks, can_lift=lambda: _optimizer_hooks() == (1, 1))

# Seeing a tensor's memory pass to code that writes without telling autograd.
DATA = Attribute("torch:Tensor", "data")
NUMPY = Attribute("torch:Tensor", "numpy")
DLPACK = Attribute("torch:Tensor", "__dlpack__")
TO_DLPACK = Attribute("torch.utils.dlpack", "to_dlpack")
CUDA_ARRAY_INTERFACE = Attribute("torch:Tensor", "__cuda_array_interface__")

# Computing a cross-entropy by chunks.
CROSS_ENTROPY = Attribute("torch._C:_nn", "cross_entropy_loss")
FLOAT = Attribute("torch:Tensor", "float")
COMPILED_CALL = Attribute("torch._dynamo.eval_frame", "_callback_from_stance")

# Showing the checks what a loss is given, and what a checkpoint has loaded.
LOSSES = {
    "classes": (CROSS_ENTROPY, Attribute("torch._C:_nn", "nll_loss_nd")),
    "binary": (
        Attribute("torch._C:_nn", "binary_cross_entropy"),
        Attribute("torch", "binary_cross_entropy_with_logits"),
    ),
    "regression": (
        Attribute("torch._C:_nn", "mse_loss"),
        Attribute("torch._C:_nn", "l1_loss"),
        Attribute("torch._C:_nn", "smooth_l1_loss"),
        Attribute("torch._C:_nn", "huber_loss"),
    ),
}
LOAD_STATE_DICT = Attribute("torch.nn:Module", "load_state_dict")

# Finding the line of a loss that broadcasts, for one forward after a suspicion.
BROADCASTING = (
    Attribute("torch:Tensor", "__sub__"),
    Attribute("torch:Tensor", "__mul__"),
    Attribute("torch", "broadcast_tensors"),
)

# Keeping all of this from changing what torch computes, traces or compiles.
PLAIN_OPERATORS = Patch("kernels under a mode", _has_matmul_kernel)
INFERENCE_MODE_EXIT = Attribute("torch:inference_mode", "__exit__")
DYNAMO_MODULE_CALL = Attribute("torch._dynamo.variables.nn_module", "unpatched_nn_module_call_impl")
DYNAMO_SET_CALLBACK = Attribute("torch._dynamo.eval_frame", "_maybe_set_eval_frame")
SCRIPT_BUILTINS = Patch("TorchScript's builtins", _scriptable_cross_entropies)
HOOK_BAN = Attribute("torch._C:_autograd", "_saved_tensors_hooks_disable")
HOOK_BAN_END = Attribute("torch._C:_autograd", "_saved_tensors_hooks_enable")
JIT_TRACERS = (
    Attribute("torch._C", "_create_function_from_trace"),
    Attribute("torch._C", "_create_function_from_trace_with_dict"),
    Attribute("torch._C", "_create_graph_by_tracing"),
    Attribute("torch._C:ScriptModule", "_create_method_from_trace"),
    Attribute("torch._C:ScriptModule", "_create_method_from_trace_with_dict"),
)

# Resuming `torch.tensor(..., device=)`.
CONSTRUCTORS = Patch("constructors under a mode", lambda: torch._C._only_lift_cpu_tensors())

# Two stacks that we share with the user. Entries come and go too often for `applied`, so a suspension takes
# ours out with `without_our_modes` and `without_packing`.
Patch("dispatch modes", lambda: torch._C._len_torch_dispatch_stack())
Patch("saved-tensor hooks", lambda: torch._C._autograd._top_saved_tensors_default_hooks(False))

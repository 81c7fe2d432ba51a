"""How far a step of one of torch's optimizers got, by the names of its frames."""

from types import FrameType

from torchdebug._torch_private import goes_without, private

_STEPS = "Reading an optimizer's frames"
_INSTEAD = "A step that fails counts as half applied."
_UPDATES = ("_single_tensor_", "_multi_tensor_", "_fused_")

private("torch.optim.adam:Adam._init_group", _STEPS)
private("torch.optim.adam:_single_tensor_adam", _STEPS)
private("torch.optim.adam:_multi_tensor_adam", _STEPS)
private("torch.optim.adam:_fused_adam", _STEPS)

_HOOKS = "Finding an optimizer's hooks"
_global_pre_hooks = private("torch.optim.optimizer:_global_optimizer_pre_hooks", _HOOKS)
_global_post_hooks = private("torch.optim.optimizer:_global_optimizer_post_hooks", _HOOKS)


def is_creating_state(frame: FrameType) -> bool:
    return not goes_without(_STEPS, _INSTEAD) and frame.f_code.co_name == "_init_group"


def is_updating(frame: FrameType) -> bool:
    return not goes_without(_STEPS, _INSTEAD) and frame.f_code.co_name.startswith(_UPDATES)


def group_in(frame: FrameType) -> object:
    """The parameter group whose state `frame` was creating."""
    return frame.f_locals.get("group") if is_creating_state(frame) else None


def parameter_in(frame: FrameType) -> object:
    return frame.f_locals.get("param", frame.f_locals.get("p"))


def has_step_hooks(optimizer: object) -> bool:
    """Return whether a hook other than ours, global or its own, would see its groups during a step."""
    if goes_without(_HOOKS, "An update never goes by buckets."):
        return True
    if any(table for name, table in vars(optimizer).items() if "step" in name and name.endswith("hooks")):
        return True
    hooks = (*_global_pre_hooks.values(), *_global_post_hooks.values())
    return any(not str(getattr(hook, "__module__", "")).startswith("torchdebug.") for hook in hooks)

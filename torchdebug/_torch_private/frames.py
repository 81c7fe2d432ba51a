"""Reads torch's frames in a traceback: backward's, checkpoint's, a loader's, an optimizer's and dynamo's."""

import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch.utils.data import BatchSampler, SequentialSampler

from torchdebug._torch_private import goes_without, private, private_module
from torchdebug._torch_private.module_calls import children_of
from torchdebug._torch_private.module_names import COLLATION, COMPILER
from torchdebug._util.describe import is_tensor

_STEPS = "Reading an optimizer's frames"
_WITHOUT_STEPS = "A step that fails counts as half applied."
_UPDATES = ("_single_tensor_", "_multi_tensor_", "_fused_")

private("torch.optim.adam:Adam._init_group", _STEPS)
private("torch.optim.adam:_single_tensor_adam", _STEPS)
private("torch.optim.adam:_multi_tensor_adam", _STEPS)
private("torch.optim.adam:_fused_adam", _STEPS)

_HOOKS = "Finding an optimizer's hooks"
_global_pre_hooks = private("torch.optim.optimizer:_global_optimizer_pre_hooks", _HOOKS)
_global_post_hooks = private("torch.optim.optimizer:_global_optimizer_post_hooks", _HOOKS)
_TRACING = "Reading torch.compile's frames"
_WITHOUT_TRACING = "An error in compiled code is placed at the compiled module."

private_module(COMPILER, _TRACING)


def fetched_indices(frame: FrameType) -> Sequence[object] | None:
    """The dataset indices of the batch, if `frame` was fetching them in this process."""
    if frame.f_code.co_qualname != "_MapDatasetFetcher.fetch":
        return None
    indices = frame.f_locals.get("possibly_batched_index")
    return indices if type(indices) is list else None


def awaited_indices(frame: FrameType) -> Sequence[object] | None:
    """The dataset indices of the batch that `frame` awaited from a worker. Known only without shuffling."""
    if frame.f_code.co_qualname != "_MultiProcessingDataLoaderIter._next_data":
        return None
    loader = vars(frame.f_locals["self"])
    batches = loader.get("_index_sampler")
    if type(batches) is not BatchSampler or type(batches.sampler) is not SequentialSampler:
        return None
    if not loader.get("_in_order", True) or "_rcvd_idx" not in loader:
        return None
    first = (loader["_rcvd_idx"] - 1) * batches.batch_size
    return range(first, first + batches.batch_size)


def collated_samples(frame: FrameType) -> object:
    """What `frame` was putting into a batch, if that was its work."""
    is_collating = frame.f_code.co_name == "collate" and frame.f_globals.get("__name__") == COLLATION
    return frame.f_locals.get("batch") if is_collating else None


def keys_being_loaded(frame: FrameType) -> list[str]:
    """If `frame` is the safe unpickler's: the keys that lead to what it is reading, outermost first."""
    if frame.f_code.co_qualname != "Unpickler.load" or "self" not in frame.f_locals:
        return []
    state = vars(frame.f_locals["self"])
    # Each level has the keys and values read so far for the container that ends the level before it.
    levels = [*state.get("metastack", ()), state.get("stack", [])]
    if not levels[0] or not isinstance(levels[0][0], dict):
        return []
    # The only key of a dict starts no level.
    pending = [levels[0][1:]]
    pending += [level for outer, level in pairwise(levels) if outer and isinstance(outer[-1], dict)]
    keys = [items[::2][-1] for items in pending if items]
    return [key for key in keys if type(key) is str]


def backward_in(frame: FrameType) -> tuple[Sequence[Any], bool] | None:
    """If `frame` started the engine: the roots, and whether the graph was to be kept."""
    module = frame.f_globals.get("__name__")
    if frame.f_code.co_name != "_engine_run_backward" or module != "torch.autograd.graph":
        return None
    options = frame.f_locals.get("args", ())
    return frame.f_locals.get("t_outputs", ()), len(options) < 2 or bool(options[1])


def checkpointed_function(frame: FrameType) -> object:
    """If `frame` is where torch.utils.checkpoint computes something again: what it calls to do so."""
    if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    recompute = getattr(frame.f_locals.get("frame"), "recompute_fn", None)
    if recompute is None:
        return None
    cells = dict(zip(recompute.__code__.co_freevars, recompute.__closure__ or (), strict=True))
    return cells["fn"].cell_contents if "fn" in cells else None


def is_creating_state(frame: FrameType) -> bool:
    return not goes_without(_STEPS, _WITHOUT_STEPS) and frame.f_code.co_name == "_init_group"


def is_updating(frame: FrameType) -> bool:
    return not goes_without(_STEPS, _WITHOUT_STEPS) and frame.f_code.co_name.startswith(_UPDATES)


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


def is_graph(module: object) -> bool:
    return issubclass(type(module), fx.GraphModule)


@dataclass(frozen=True)
class TracedCall:
    """The innermost module call around an operation that torch.compile traced."""

    path: str
    """The module's path, from the module at which the compiled code started."""
    kind: type
    operands: tuple[torch.Tensor, ...]
    """The operation's tensor arguments, which are known only while it is being traced."""


def traced_call(frames: Sequence[tuple[FrameType, int]]) -> TracedCall | None:
    """Find the innermost traced module call in a traceback, given as frames with their line numbers."""
    found = None
    for frame, line in frames:
        node = _node(frame, line)
        if node is not None and node.meta.get("nn_module_stack"):
            source, kind = list(node.meta["nn_module_stack"].values())[-1]
            arguments = frame.f_locals.get("args")
            if not isinstance(arguments, tuple | list):
                arguments = found.operands if found else ()
            found = TracedCall(_path(source), kind, tuple(filter(is_tensor, arguments)))
    return None if goes_without(_TRACING, _WITHOUT_TRACING) else found


def uncompiled(module: nn.Module) -> tuple[str, nn.Module]:
    """The path and the module that `torch.compile` wrapped in `module`; else `module` itself."""
    inner = children_of(module).get("_orig_mod")
    return ("", module) if inner is None else ("_orig_mod", inner)


def _node(frame: FrameType, line: int) -> fx.Node | None:
    if frame.f_code.co_filename.startswith("<eval_with_key>."):
        graph = frame.f_locals.get("self")
        name = re.match(r"\s*(\w*)", linecache.getline(frame.f_code.co_filename, line))
        if name is None or not isinstance(graph, fx.GraphModule):
            return None
        return next((node for node in graph.graph.nodes if node.name == name[1]), None)
    if not str(frame.f_globals.get("__name__")).startswith(("torch._dynamo.utils", "torch.fx.interpreter")):
        return None
    node = frame.f_locals.get("node")
    return node if isinstance(node, fx.Node) else None


def _path(source: str) -> str:
    """`L['self']._modules['stages']._modules['1'].fc` is `stages.1.fc`."""
    return ".".join(step for step in re.findall(r"\w+", source)[2:] if step != "_modules")

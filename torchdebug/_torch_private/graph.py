"""Reading an autograd graph, and the order of its nodes, without running or allocating anything."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.autograd.graph import Node

from torchdebug._torch_private import goes_without, private, unavailable
from torchdebug._torch_private.dispatch import WATCHING, OperationMode
from torchdebug._torch_private.operators import Operator

_SAVED = "Reading what a graph has saved"
_RAW = "_raw_saved_"
private(f"torch._C:_functions.MulBackward0.{_RAW}self", _SAVED)
private("torch._C:_functions.MulBackward0._saved_self", _SAVED)
private("torch._C:_functions.NllLossBackward0._saved_reduction", _SAVED)
private("torch._C:_functions.NllLossBackward0._saved_total_weight", _SAVED)
private("torch._C:_functions.SoftmaxBackward0._saved_dim", _SAVED)
private("torch._C:_functions.ScaledDotProductFlashAttentionForCpuBackward0._saved_is_causal", _SAVED)
_NO_REDUCTION = 0
_MEAN = 1

_NO_RECOMPUTING = "torchdebug is only reading the graph"
ORDER = "Dating autograd graphs"
_get_sequence_nr = private("torch.autograd:_get_sequence_nr", ORDER)
private("torch._C:_functions.AddBackward0._sequence_nr", ORDER)
_running_node = private("torch._C:_current_autograd_node", ORDER)
_OF_A_LEAF = 2**64 - 1


class Packed:
    """What a checkpoint scope leaves in the graph in place of a saved tensor."""

    __slots__ = ()

    def held(self) -> Iterable[torch.Tensor]:
        """The tensors that this keeps alive."""
        raise NotImplementedError

    def stands_for(self) -> tuple[int, int]:
        """An identity for the storage that plain autograd would hold here, and its bytes."""
        raise NotImplementedError

    def problem(self) -> str | None:
        """The message of the error that backward would raise here, if it would."""
        raise NotImplementedError


@dataclass(frozen=True)
class SavedValue:
    name: str
    """The operator's name for it: `self`, `result`, `weight`."""
    held: tuple[torch.Tensor, ...]
    """The tensor itself, or what a checkpoint scope keeps to compute it again."""
    problem: str | None = None
    """The error that backward would raise, if the value has been freed or overwritten in place."""
    packed: Packed | None = None


class _Peek(threading.local):
    active = False
    found: Packed | None = None


class _Stop(Exception):
    pass


class _StopAtFirstOperation(OperationMode):
    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.name == "detach":
            return operator.function(*args)
        raise _Stop


_peek = _Peek()


def yield_to_reader(packed: Packed) -> None:
    """For the top of an unpack hook: if `saved_values` is the caller, hand `packed` over and do no work."""
    if _peek.active:
        _peek.found = packed
        raise _Stop


def walk(roots: Iterable[Node | None], seen: set[Node] | None = None) -> Iterator[Node]:
    """Yield each node behind `roots` that is not in `seen`, nearest first, and add it to `seen`."""
    seen = set() if seen is None else seen
    pending = deque(roots)
    while pending:
        node = pending.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            for following, _ in node.next_functions:
                pending.append(following)


def saved_values(node: Node) -> Iterator[SavedValue]:
    """What `node` saved for backward. What is behind another library's hooks is left out."""
    for name in _saved_names(type(node)):
        try:
            yield from _read(node, name)
        except RuntimeError as error:
            yield SavedValue(name, (), str(error))


@cache
def _saved_names(kind: type) -> tuple[str, ...]:
    if goes_without(_SAVED, "Reports leave out activations, and may not find where backward failed."):
        return ()
    return tuple(name.removeprefix(_RAW) for name in dir(kind) if name.startswith(_RAW))


def _read(node: Node, name: str) -> list[SavedValue]:
    slots = _as_tuple(getattr(node, _RAW + name))
    if not all(hasattr(slot, "unpack_hook") for slot in slots):
        return _read_blind(node, name)
    if any(slot.unpack_hook is not None for slot in slots):
        return [_from_packed(name, slot.data) for slot in slots if isinstance(slot.data, Packed)]
    held = tuple(slot.data for slot in slots if slot.data is not None)
    try:
        # Such a function lets its tensors be read only once, and backward needs them.
        if not getattr(getattr(node, "_forward_cls", None), "clear_saved_tensors_on_access", False):
            _unpack(node, name)
    except RuntimeError as error:
        return [SavedValue(name, held, str(error))]
    return [SavedValue(name, held)] if held else []


def _read_blind(node: Node, name: str) -> list[SavedValue]:
    """Torch 2.8 cannot say whether a value is behind hooks: unpack it, and stop them before they compute."""
    _peek.active = True
    try:
        with ExitStack() as guards:
            # torch.utils.checkpoint installs hooks before it calls the user's function again, and fails.
            with suppress(RuntimeError):  # Hooks are in use already.
                guards.enter_context(torch.autograd.graph.disable_saved_tensors_hooks(_NO_RECOMPUTING))
            if not unavailable(WATCHING):
                guards.enter_context(_StopAtFirstOperation())
            held = tuple(tensor for tensor in _unpack(node, name) if tensor is not None)
        return [SavedValue(name, held)] if held else []
    except _Stop:
        return [] if _peek.found is None else [_from_packed(name, _peek.found)]
    except RuntimeError as error:
        if _NO_RECOMPUTING in str(error):
            return []
        raise
    finally:
        _peek.active = False
        _peek.found = None


def _unpack(node: Node, name: str) -> tuple[Any, ...]:
    is_custom = isinstance(node, torch.autograd.function.FunctionCtx)
    return _as_tuple(getattr(node, "saved_tensors" if is_custom else f"_saved_{name}"))


def _from_packed(name: str, packed: Packed) -> SavedValue:
    return SavedValue(name, tuple(packed.held()), packed.problem(), packed)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple | list):
        return tuple(value)
    return () if value is None else (value,)


def saves_tensors(node: Node) -> bool:
    return bool(_saved_names(type(node)))


def roots_of(outputs: Iterable[Any]) -> list[Node | None]:
    """The nodes that backward starts from. An output is a tensor or a gradient edge."""
    roots = []
    for output in outputs:
        if not isinstance(output, torch.Tensor):
            roots.append(output.node)
        elif output.requires_grad:
            roots.append(torch.autograd.graph.get_gradient_edge(output).node)
    return roots


def counted_targets(outputs: Iterable[Any]) -> float | None:
    """What the one mean cross-entropy behind `outputs` divides by. None if there is not exactly one."""
    nodes = walk(roots_of(outputs))
    losses: list[Any] = [node for node in nodes if type(node).__name__.startswith("NllLoss")]
    if len(losses) != 1 or unavailable(_SAVED) or losses[0]._saved_reduction != _MEAN:
        return None
    return float(losses[0]._saved_total_weight)


def is_reduced(loss: Node) -> bool:
    """Return whether the node of a loss is known to sum or average its terms."""
    return bool(getattr(loss, "_saved_reduction", _NO_REDUCTION) != _NO_REDUCTION)


def is_causal(attention: Node) -> bool:
    """Return whether the node of a fused attention was given `is_causal`, or may have been."""
    return bool(getattr(attention, "_saved_is_causal", True))


def saved_dimension(node: Node) -> int | None:
    """Return the `dim` that an operation such as softmax was given, which may be negative."""
    dimension: int | None = getattr(node, "_saved_dim", None)
    if dimension is not None and dimension >= 2**63:  # Torch hands it over unsigned.
        return dimension - 2**64
    return dimension


def shape_before_view(node: Node) -> list[int] | None:
    """Return the shape that a `view`, `reshape` or `flatten` was given. None for any other node."""
    is_view = node.name().startswith(("ViewBackward", "UnsafeViewBackward", "ReshapeAliasBackward"))
    sizes = getattr(node, "_saved_self_sym_sizes", None) if is_view else None
    return None if sizes is None else list(sizes)


def next_number() -> int:
    """The number that this thread's next node will get."""
    return 0 if unavailable(ORDER) else int(_get_sequence_nr())


def number_of(node: Node) -> int | None:
    """Return a node's sequence number, or None for the node of a leaf, which belongs to no step."""
    number: int = _OF_A_LEAF if unavailable(ORDER) else node._sequence_nr()
    return None if number == _OF_A_LEAF else number


def running_node() -> Node | None:
    """The node that backward is running on this thread."""
    node: Node | None = None if unavailable(ORDER) else _running_node()
    return node

"""The order in which autograd made its nodes."""

from torch.autograd.graph import Node

from torchdebug._torch_private import private, unavailable

ORDER = "Dating autograd graphs"
_get_sequence_nr = private("torch.autograd:_get_sequence_nr", ORDER)
private("torch._C:_functions.AddBackward0._sequence_nr", ORDER)
_running_node = private("torch._C:_current_autograd_node", ORDER)
_OF_A_LEAF = 2**64 - 1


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

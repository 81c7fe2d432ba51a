"""Hearing of the calls of torch's losses, whatever name or module they are called through."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from torchdebug._torch_private import patches
from torchdebug._torch_private.compiler import inside_compiled_code, scriptable, transparent
from torchdebug._torch_private.transforms import is_transformed

_NO_REDUCTION = 0


class LossCall(NamedTuple):
    """The arguments of a loss. Keeping it would keep the graph alive."""

    family: str
    """`classes` for cross-entropy and `nll_loss`, `binary`, or `regression`."""
    prediction: Tensor
    target: Tensor
    counts_all: bool
    """Whether it sums or averages with no weights, so that the caller cannot leave out a target later."""
    ignore_index: int | None = None


@contextmanager
def watching_losses(before: Callable[[LossCall], None]) -> Iterator[None]:
    """Call `before` ahead of each loss, except in code that is being compiled, traced or transformed."""

    def wrapper_for(family: str) -> Callable[..., Any]:
        @transparent
        def loss(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not (is_compiling() or inside_compiled_code() or kwargs or is_transformed()):
                call = _parsed(family, args)
                if call is not None:
                    before(call)
            return original(*args, **kwargs)

        return loss

    with ExitStack() as stack:
        for family, rows in patches.LOSSES.items():
            for row in rows:
                if row.current() is not None:
                    stack.enter_context(row.wrapped(wrapper_for(family)))
                    stack.enter_context(scriptable(row, f"aten::{row.name.rpartition('.')[2]}"))
        yield


def _parsed(family: str, args: tuple[Any, ...]) -> LossCall | None:
    """Name the arguments, if they are in the order in which `torch.nn.functional` passes them."""
    match family, args:
        case "classes", (Tensor() as scores, Tensor() as target, weight, int(reduction), int(ignored), *_):
            return LossCall(family, scores, target, weight is None and reduction != _NO_REDUCTION, ignored)
        case "binary", (Tensor() as scores, Tensor() as target, weight, *_, int(reduction)):
            return LossCall(family, scores, target, weight is None and reduction != _NO_REDUCTION)
        case "regression", (Tensor() as prediction, Tensor() as target, int(reduction), *_):
            return LossCall(family, prediction, target, reduction != _NO_REDUCTION)
    return None

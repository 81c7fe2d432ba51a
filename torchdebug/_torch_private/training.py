"""The places where a run watches torch: module calls, backward, `.data` and a DataLoader's batches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchdebug._torch_private import goes_without, patches, private, private_fields, unavailable
from torchdebug._torch_private.compiler import inside_compiled_code, never_compiled, transparent
from torchdebug._torch_private.dispatch import hidden_from_guards
from torchdebug._torch_private.module_calls import TABLES
from torchdebug._torch_private.sharing import DATA, ROLLBACK

MODULE_CALLS = "Watching module calls"
BACKWARD = "Watching backward"
_NORMS = "Finding other libraries' batch norms"
_TRACING = "Staying out of torch.compile's graphs"

private("torch.nn:Module._call_impl", MODULE_CALLS)
private("torch.autograd:_engine_run_backward", BACKWARD)

private_fields(nn.Module(), ROLLBACK, *TABLES)
private("torch:Tensor._backward_hooks", ROLLBACK)
private("torch:Tensor._post_accumulate_grad_hooks", ROLLBACK)
_BatchNorm = private("torch.nn.modules.batchnorm:_BatchNorm", _NORMS)
_LOADERS = "Watching data loaders"
_LoaderIterator = private("torch.utils.data.dataloader:_BaseDataLoaderIter", _LOADERS)


class CallWatcher(Protocol):
    wants_calls: bool

    def around_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AbstractContextManager[Callable[[Any], Any]] | None:
        """The context gives a function through which the call's result passes."""


class Backward:
    """One run of the engine. A watcher may replace `gradients`."""

    def __init__(self, roots: Any, gradients: Any, keeps_graph: bool, accumulates: bool) -> None:
        self.roots = roots
        self.gradients = gradients
        self.keeps_graph = keeps_graph
        self.accumulates = accumulates
        self.losses: list[Tensor] = [root for root in roots if isinstance(root, Tensor)]
        """The roots as they were before a GradScaler multiplied them."""

    @property
    def is_scaled(self) -> bool:
        """Whether a GradScaler has multiplied a loss, and so the gradients."""
        roots = set(map(id, self.roots))
        return any(id(loss) not in roots for loss in self.losses)


@contextmanager
def watching_calls(watcher: CallWatcher) -> Iterator[None]:
    """Pass each call of a module through `watcher`.

    Global module hooks would not do: an interrupt skips them, and they are traced by `torch.compile`.
    """
    if unavailable(MODULE_CALLS):
        yield
        return
    # Dynamo notes the unpatched method when it is first imported.
    tracing = private("torch._dynamo.variables.nn_module:", _TRACING)
    private_fields(tracing, _TRACING, "unpatched_nn_module_call_impl")

    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        @transparent
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not watcher.wants_calls or inside_compiled_code():
                return original(module, *args, **kwargs)
            context = watcher.around_call(module, args, kwargs)
            if context is None:
                return original(module, *args, **kwargs)
            with context as returned:
                return returned(original(module, *args, **kwargs))

        return call

    with ExitStack() as stack:
        stack.enter_context(patches.MODULE_CALL.replaced(watched))
        if not goes_without(_TRACING, "Compiled code may be compiled again."):
            # Taking ours for the original, dynamo goes straight to `forward`, as it does without us.
            stack.enter_context(patches.DYNAMO_MODULE_CALL.replaced(lambda _: nn.Module._call_impl))
        stack.enter_context(hidden_from_guards())
        yield


def watching_backward(
    around: Callable[[Backward], AbstractContextManager[object]],
) -> AbstractContextManager[None]:
    """Enter `around(backward)` for each run of autograd's engine."""
    if unavailable(BACKWARD):
        return nullcontext()

    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        @never_compiled
        def run(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) < 2 or torch.compiler.is_compiling():
                return original(roots, *args, **kwargs)
            backward = Backward(roots, args[0], args[1], kwargs.get("accumulate_grad", False))
            with around(backward):
                return original(roots, backward.gradients, *args[1:], **kwargs)

        return run

    return patches.ENGINE.replaced(watched)


def watching_data(
    on_get: Callable[[Tensor, Tensor], None], on_set: Callable[[Tensor, Tensor], None]
) -> AbstractContextManager[None]:
    """Hear of each use of `Tensor.data`. A write through it bumps no version, so nothing else shows one."""

    @never_compiled
    def get(tensor: Tensor) -> Any:
        data = DATA.__get__(tensor)
        on_get(tensor, data)
        return data

    @never_compiled
    def set_(tensor: Tensor, data: Tensor) -> None:
        on_set(tensor, data)
        DATA.__set__(tensor, data)

    return patches.DATA.replaced(lambda _: property(get, set_))


def hooks_of(tensor: Tensor) -> dict[int, Any]:
    """The table that `register_hook` fills."""
    return getattr(tensor, "_backward_hooks", None) or {}


def all_hooks_of(tensor: Tensor) -> tuple[dict[int, Any] | None, ...]:
    """That table, and the one that `register_post_accumulate_grad_hook` fills."""
    return hooks_of(tensor), getattr(tensor, "_post_accumulate_grad_hooks", None)


def batches_yielded(iterator: object) -> int | None:
    """How far a DataLoader's iterator has got; None for anything else."""
    count = getattr(iterator, "__dict__", {}).get("_num_yielded")
    return count if isinstance(count, int) else None


def prefers_foreach(parameters: list[Tensor]) -> bool:
    """Return whether torch's optimizers would by default update these parameters with foreach kernels."""
    return all(not parameter.is_cpu and parameter.device.type != "mps" for parameter in parameters)


def is_batch_norm(module: nn.Module) -> bool:
    if goes_without(_NORMS, "Only torch's own layers are known."):
        return isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm)
    return isinstance(module, _BatchNorm)


def watching_batches(around: Callable[[Any], AbstractContextManager[None]]) -> AbstractContextManager[None]:
    """Enter `around(iterator)` each time that a batch is asked for."""

    @never_compiled
    def draw(original: Callable[[Any], Any], iterator: Any) -> Any:
        with around(iterator):
            return original(iterator)

    if goes_without(_LOADERS, "Epochs inside a function or a trainer are not seen."):
        return nullcontext()
    return patches.NEXT_BATCH.wrapped(draw)


def watching_drawn_batches(after: Callable[[object, object], None]) -> AbstractContextManager[None]:
    """Call `after(iterator, batch)` for each batch that a DataLoader has given."""

    @never_compiled
    def draw(original: Callable[[Any], Any], iterator: Any) -> Any:
        batch = original(iterator)
        after(iterator, batch)
        return batch

    return nullcontext() if unavailable(_LOADERS) else patches.NEXT_BATCH.wrapped(draw)


def workers_of(iterator: object) -> int:
    return int(getattr(iterator, "_num_workers", 0))


def loader_iterator_types() -> list[type]:
    return [] if unavailable(_LOADERS) else [_LoaderIterator]


def dataset_of(iterator: object) -> object:
    return getattr(iterator, "_dataset", None)


def worker_processes_of(iterator: object) -> list[Any]:
    """The worker processes of a DataLoader's iterator, including any that have exited."""
    return getattr(iterator, "_workers", [])


def has_persistent_workers(iterator: object) -> bool:
    return getattr(iterator, "_persistent_workers", True)


def length_of(iterator: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # An iterable data set.
        return len(iterator)
    return None


def batch_size_of(iterator: object) -> int | None:
    size = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None

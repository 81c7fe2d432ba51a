"""What an operator's schema says that it reads, writes and returns."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from torchdebug._torch_private import private
from torchdebug._torch_private.sharing import CHECKPOINTING

_OpOverload = private("torch._ops:OpOverload", CHECKPOINTING)
_sample_schema = private("torch:ops.aten.add.Tensor._schema", CHECKPOINTING)
if not (isinstance(_OpOverload, type) and isinstance(_sample_schema, torch.FunctionSchema)):
    _OpOverload = ()  # Every operator then counts as foreign.

# Batch normalisation updates these without saying so in its schema.
RUNNING_STATISTICS = {"running_mean", "running_var"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift"}
# Like the pointwise ones, these can be repeated. Other writers may fail half-way, as index_reduce_ does.
_OVERWRITES = {"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "random_", "exponential_"}
_MOVES_STORAGE = {"resize_", "resize_as_", "set_", "record_stream"}
# These keep their dropout state where no generator can restore it.
_HIDDEN_STATE = {"_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state"}
# Its result has no memory behind it.
_PLACEHOLDERS = {"_efficientzerotensor"}
# A second run could differ, or would have to wait for the device.
_UNREPEATABLE_TAGS = {"nondeterministic_bitwise", "dynamic_output_shape", "data_dependent_output"}
# On a GPU these use atomics, or let threads race for an index that occurs twice. No tag says so.
_RACY_ON_GPU = {
    *("index_add", "index_copy", "index_put", "index_reduce", "_index_put_impl", "_unsafe_index_put", "put"),
    *("scatter", "scatter_add", "scatter_reduce", "_unsafe_masked_index_put_accumulate"),
    *("cumsum", "cumprod", "logcumsumexp", "histc", "kthvalue", "median", "nanmedian"),
    *("max_unpool2d", "max_unpool3d", "nll_loss2d_forward"),
}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_addmm_activation"}
_COLLECTIVE = re.compile(
    r"c10d|dtensor|symm_mem|fsdp|nccl|all_?(reduce|gather|to_?all)|reduce_?scatter|broadcast|barrier|send|recv"
)
_TRANSPOSED = 6  # The position of that argument of a convolution.


@dataclass(frozen=True, slots=True)
class Operator:
    """The facts about one overload of an operator that dispatch modes need, read once from its schema."""

    function: Any
    """Runs it."""
    name: str
    overload: Any = None
    """What a dispatch mode is given, such as `torch.ops.aten.add.Tensor`."""
    written: tuple[tuple[int, str], ...] = ()
    """The position and name of each argument that it writes."""
    is_view: bool = False
    reshapes_in_place: bool = False
    is_random: bool = False
    is_foreign: bool = False
    """Not one of torch's own: its schema is not to be trusted."""
    is_repeatable: bool = False
    """Running it again on the same arguments gives the same bits, unless `varies_on_gpu` says otherwise."""
    survives_failure: bool = False
    """If one of its allocations fails, it can be called again. Running statistics need restoring first."""
    has_switches: bool = False
    """Whether global switches, such as TF32's, choose its kernel only as it runs."""
    may_vary: bool = False
    """Whether `varies_on_gpu` needs to be asked."""
    forgets_versions: bool = False
    """Under a dispatch mode it writes to its first argument, a list, without bumping the versions."""


# By id, as an operator's hash is slow. The list keeps those ids taken.
_known: dict[int, Operator] = {}
_alive: list[object] = []


def operator_for(function: Any) -> Operator:
    if (operator := _known.get(id(function))) is None:
        operator = _known[id(function)] = _describe(function)
        _alive.append(function)
    return operator


def _describe(function: Any) -> Operator:
    if not isinstance(function, _OpOverload):
        return Operator(function, str(function), function, is_foreign=True)
    schema = function._schema
    tags = {tag.name for tag in function.tags}
    namespace, _, name = schema.name.partition("::")
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in RUNNING_STATISTICS
    )
    returns_aliases = bool(schema.returns) and all(result.alias_info for result in schema.returns)
    is_foreign = namespace not in ("aten", "prim", "profiler")
    has_out = any(argument.is_out for argument in schema.arguments)
    is_unrepeatable = name in _MOVES_STORAGE | _HIDDEN_STATE | _PLACEHOLDERS or tags & _UNREPEATABLE_TAGS
    return Operator(
        function if is_foreign else getattr(function, "_op", function),  # One Python call less.
        name,
        function,
        written,
        is_view=not written and not is_foreign and (returns_aliases or name in _UNDECLARED_VIEWS),
        reshapes_in_place="inplace_view" in tags and name not in _MOVES_STORAGE,
        is_random="nondeterministic_seeded" in tags,
        is_foreign=is_foreign,
        forgets_versions=name.startswith("_foreach_") and name.endswith("_"),
        survives_failure=_is_pure(schema) if is_foreign else _writes_last(name, written, tags),
        has_switches=name in PRODUCTS or name == "convolution",
        may_vary=name.rstrip("_") in _RACY_ON_GPU or name == "convolution",
        is_repeatable=namespace == "aten" and not is_unrepeatable and not has_out,
    )


def _writes_last(name: str, written: tuple[tuple[int, str], ...], tags: set[str]) -> bool:
    """Return whether one of torch's own operators writes nothing until it has all its memory."""
    writes_only_statistics = all(argument in RUNNING_STATISTICS for _, argument in written)
    return writes_only_statistics or name in _OVERWRITES or "pointwise" in tags


def _is_pure(schema: Any) -> bool:
    """Return whether a custom operator has no side effects, as far as its schema and its name tell."""
    if schema.is_mutable or not schema.returns or schema.name.endswith("_"):
        return False
    return not _COLLECTIVE.search(schema.name)


def written_by(operator: Operator, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that this call writes."""
    items: list[object] = []
    for position, name in operator.written:
        value = args[position] if position < len(args) else kwargs.get(name)
        items += value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


def varies_on_gpu(operator: Operator, args: Any) -> bool:
    """Return whether this call of an operator that `may_vary` could give other bits if it ran again."""
    if args[0].is_cpu:
        return False
    if operator.name != "convolution":
        return True
    # cuDNN keeps its benchmarks per thread, so autograd's thread could choose another kernel.
    # A transposed convolution runs a backward kernel, and some of those use atomics.
    cudnn = torch.backends.cudnn
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return bool(cudnn.benchmark or (args[_TRANSPOSED] and not is_deterministic))


def is_multi_tensor(function: Any) -> bool:
    """Return whether a torch function is of the foreach or fused kind. See Note [The write detector]."""
    name = getattr(function, "__name__", "")
    return "foreach" in name or "fused" in name

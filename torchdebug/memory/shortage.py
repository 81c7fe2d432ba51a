"""The few holders that matter when a device lacks memory, and how each could be made to let go."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from torchdebug._introspect.layer_names import as_expression
from torchdebug._util.interpreter import read_locals
from torchdebug._util.sizes import MIB
from torchdebug.memory.census import Deadline
from torchdebug.memory.holders import Attribution, HolderKey, Holding
from torchdebug.memory.scopes import RootSet, Tier, locals_of, scopes_of
from torchdebug.reports.memory import Role

_SECONDS = 1.0
_MOST_NAMED = 3
_LEAST_SHARE = 0.1
_LEAST_BYTES = MIB
# A holder of fewer tensors may be the batch, which the step needs.
_LEAST_STORAGES = 4
_PREDICTIONS = "the logits that Trainer keeps from every batch of an evaluation"
_FOR_PREDICTIONS = (
    "reduce the logits that Trainer keeps, with `preprocess_logits_for_metrics`, "
    "or move them to the host, with `eval_accumulation_steps`"
)


class LargeHolder(NamedTuple):
    name: str
    """As a sentence holds it."""
    nbytes: int
    remedy: str
    """What would free it, as an order. Empty for what a step is likely to need."""


def large_holders(
    namespace: Mapping[str, Any],
    frames: Iterable[FrameType],
    device: str | None,
    *,
    total: int = 0,
    trained: Iterable[Tensor] | None = None,
) -> list[LargeHolder]:
    """Return the variables that hold a tenth or more of the memory on `device`, largest first.

    Args:
        namespace: The user's globals.
        frames: Those whose locals are searched too.
        device: Such as `cuda:0`. None stands for any accelerator.
        total: The bytes of which a holder needs a tenth, if that is more than all holders have.
        trained: The weights, gradients and optimizer state in use, if they are known. They are left out.
    """
    frames = list(dict.fromkeys(frames))
    scopes = [*scopes_of(namespace), *locals_of(frames), *_kept_by_trainer(frames)]
    attribution = Attribution(scopes, Deadline(_SECONDS), apart_from=trained or ())
    # The parts of a variable count together, such as the weights and the optimizer state of a checkpoint.
    variables: defaultdict[HolderKey, dict[HolderKey, Holding]] = defaultdict(dict)
    for (who, where), holding in attribution.holdings.items():
        if where == device or (device is None and where != "cpu"):
            variables[who._replace(name=who.variable)][who] = holding
    results = _lists_of_results(scopes)
    holders = [
        _describe(
            who,
            parts,
            knows_trained=trained is not None,
            is_on_cpu=device == "cpu",
            is_results=(who.function, who.variable) in results,
        )
        for who, parts in variables.items()
    ]
    holders.sort(key=lambda each: -each.nbytes)
    total = max(total, sum(each.nbytes for each in holders))
    least = max(_LEAST_BYTES, _LEAST_SHARE * total)
    return [each for each in holders[:_MOST_NAMED] if each.nbytes >= least]


def _kept_by_trainer(frames: list[FrameType]) -> Iterator[RootSet]:
    """Hugging Face's Trainer gathers every batch's outputs on the device, for `compute_metrics`."""
    for frame in frames:
        if frame.f_code.co_qualname == "Trainer.evaluation_loop":
            yield RootSet({_PREDICTIONS: read_locals(frame).get("all_preds")})


def _lists_of_results(scopes: list[RootSet]) -> set[tuple[str, str]]:
    """Return the function and the name of each list that may collect a result from every batch."""
    return {
        (scope.function, name)
        for scope in scopes
        for name, value in scope.variables.items()
        if type(value) is list and len(value) >= _LEAST_STORAGES
    }


def _describe(
    variable: HolderKey,
    parts: dict[HolderKey, Holding],
    *,
    knows_trained: bool,
    is_on_cpu: bool,
    is_results: bool,
) -> LargeHolder:
    sizes: Counter[Role] = sum((each.sizes for each in parts.values()), Counter())
    nbytes = sizes.total()
    if variable.name == _PREDICTIONS:
        return LargeHolder(_PREDICTIONS, nbytes, _FOR_PREDICTIONS)
    largest = max(parts, key=lambda who: parts[who].sizes.total())
    who = largest if parts[largest].sizes.total() >= (1 - _LEAST_SHARE) * nbytes else variable
    where = f" in {who.function}()" if who.function else ""
    name = f"`{who.name}`{where}"
    idle = nbytes - sizes[Role.GRAPHS] if knows_trained else sizes[Role.OTHER]
    is_collection = sum(each.storages for each in parts.values()) >= _LEAST_STORAGES
    is_users = who.tier is Tier.VARIABLE and who.function != "forward"
    if is_results and is_users and sizes[Role.GRAPHS] > nbytes / 2:
        remedy = f"fill {name} under `torch.no_grad()`, if its tensors need no backward"
        return LargeHolder(name, nbytes, remedy)
    if not (is_collection and is_users and idle >= (1 - _LEAST_SHARE) * nbytes):
        return LargeHolder(name, nbytes, "")
    remedy = f"`del {as_expression(who.name)}`{where} if it is no longer needed"
    return LargeHolder(name, nbytes, remedy if is_on_cpu else f"{remedy}, or keep it on the CPU")

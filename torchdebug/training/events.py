"""What a run does at each forward, backward and update that the observer sees."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdebug._torch_private.graph import with_plain_formulas
from torchdebug._torch_private.training import Backward
from torchdebug.recompute.kept import any_inputs, protect
from torchdebug.recompute.saved import plain_storage
from torchdebug.training.appetite import parameters_of
from torchdebug.training.distributed import votes
from torchdebug.training.models import device_of, is_plain_layer
from torchdebug.training.sites import Role
from torchdebug.training.steps import BACKWARD, FORWARD, REST, UPDATE

if TYPE_CHECKING:
    from torchdebug.training.engine import Run


def before_call(run: "Run", module: nn.Module, args: Any) -> bool:
    """For each outermost call. Returns whether it is part of training."""
    if run.ending == "stopped":  # The rest of the cell may evaluate; a backward would end it.
        return False
    if is_plain_layer(module) and not module.state_dict(keep_vars=True):
        return False
    for savepoint in run.savepoints():
        if id(module) not in savepoint.collector.seen:
            savepoint.include({type(module).__name__: module})
    # Not a transform or a frozen encoder that is called on plain data.
    has_graph = any(isinstance(each, Tensor) and each.requires_grad for each in args)
    if not torch.is_grad_enabled() or not (
        has_graph or any(each.requires_grad for each in module.parameters())
    ):
        return False
    if run.models.note_training(module):
        run.place(device_of(module))
        run.ranks.meet(module)
    run.events += 1
    run.begin_step()
    if not run.turns or run.turns[-1].site.role in (Role.UNIT, Role.UNKNOWN):  # Not around the loop.
        run.steps.enter(FORWARD)
    for turn in run.turns:
        turn.has_forward = True
    return True


@contextmanager
def around_backward(run: "Run", backward: Backward, *, is_inside_call: bool) -> Iterator[None]:
    run.events += 1
    run.place(next((root.device for root in backward.roots if isinstance(root, Tensor)), None))
    if not is_inside_call:
        run.begin_step()
    turn = run.turns[-1] if run.turns else None
    if backward.accumulates and run.finite:
        run.finite.add_losses(backward.roots)
    if turn is not None:
        turn.before_backward(backward)
    run.steps.enter(BACKWARD)
    with around_gradients(run, backward, is_nested=False), with_plain_formulas(backward.roots):
        yield
    run.steps.enter(REST if backward.accumulates else FORWARD)
    if backward.accumulates:
        run.scopes.after_backward()
        if not run.first_leaves:
            run.first_leaves = {key for each in run.savepoints() for key in each.gradients.leaves}
        if turn is not None:
            turn.after_backward()
            run.comparison.after_backward(turn)
        run.steps.has_backward = True
        if run.finite and not run.has_optimizer():
            run.finite.check(run.models.parameters())


@contextmanager
def around_gradients(run: "Run", backward: Backward, *, is_nested: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for turn in run.turns:
            if turn.savepoint is not None and (not turn.has_snapshot or turn.split):
                turn.savepoint.gradients.copy(run.ranks.shared_weights())
                stack.enter_context(turn.savepoint.gradients.around(backward, is_nested=is_nested))
        yield


def before_update(run: "Run", optimizer: Optimizer) -> None:
    run.events += 1
    run.steps.enter(UPDATE)
    if run.guard.under_way is not optimizer:  # L-BFGS comes here after each evaluation.
        _prepare_update(run, optimizer)
    for parameter in parameters_of(optimizer) if any_inputs() else ():
        if (storage := plain_storage(parameter)) is not None:
            protect(storage, unless_saved=True)


def after_update(run: "Run") -> None:
    run.guard.end()
    run.steps.enter(REST)
    run.steps.is_complete = run.steps.is_open
    for turn in run.turns:
        turn.note_updated()


@contextmanager
def around_scaled_step(run: "Run") -> Iterator[None]:
    """A scaled loss may overflow harmlessly, and a step that GradScaler skips is a step all the same."""
    if run.finite:
        run.finite.forget_losses()
    yield
    run.steps.is_complete = run.steps.is_open


def _prepare_update(run: "Run", optimizer: Optimizer) -> None:
    run.expects_updates, run.stepped[optimizer] = True, None
    if not run.steps.is_open:
        run.steps.open()
    # GradScaler hands a fused optimizer its verdict, and the kernel skips the step.
    if run.finite and not hasattr(optimizer, "found_inf"):
        names = {id(parameter): name for name, parameter in run.models.parameters()}
        numbered = enumerate(parameters_of(optimizer))
        run.finite.check((names.get(id(each), f"parameter {number}"), each) for number, each in numbered)
    if run.options.retries:
        run.guard.make_room(optimizer, run.steps.count + 1, run.ranks.rank)
    if run.turns:
        run.ranks.vote(votes.UPDATE)
    for turn in run.turns:
        if turn.has_snapshot and turn.savepoint is not None:
            turn.savepoint.include({type(optimizer).__name__: optimizer})
        turn.note_update(optimizer)
    run.guard.begin(optimizer)

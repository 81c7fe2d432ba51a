"""Checks for a missing `model.train()` or `model.eval()`."""

import ast
import re
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.module_paths import module_table
from torchdebug._introspect.source import Function, SourcePosition, place_of
from torchdebug._torch_private.training import is_batch_norm
from torchdebug._util.text import listed
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.names import line_of, users_place
from torchdebug.training.state.models import parameters_of

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_LOOPS = (ast.For, ast.ListComp, ast.GeneratorExp)
_UPDATES = 3
_MOST_LOOKS = 20
# Alone, `val` is often a value, `dev` a device, and `eval` the online network of Q-learning.
_HELD_OUT = re.compile(
    r"(?i)(?<![a-z])((val|dev)(_|set|load|data)|(x|y|loss|acc|loader|dl)_?val\b"
    r"|eval(uat(?!e_action)|_?(loss|acc|set|load|data|dl|batch|step|model|epoch|loop|iter|fn))"
    r"|(x|y|loss|acc|loader|dl|run|do)_?eval\b|(?<!_)eval\b"
    r"|valid(?!ity|_mask)|test|held|holdout)"
)
_SCORED = re.compile(
    r"(?i)loss|criterion|entropy|correct|accura|(?<![a-z])accs?(?![a-z])|argmax|\.max\(|error"
)
_ON_PURPOSE = re.compile(r"(?i)\.train\(\)|(?<![a-z])mc(?![a-z])|monte|uncertain|\.(std|var)\(|pseudo")


@dataclass
class _SinceTraining:
    """What has happened to a model since its last call in training mode."""

    was_evaluated: bool = False
    has_run: bool = False
    """Whether it has run with gradients since its evaluation, and since the last update."""
    updates: int = 0
    looks: int = 0


class EvalMode(Check):
    """Training that goes on in eval mode after a validation.

    A model may be trained in eval mode from the start, and a teacher or a critic may pass gradients on in it.
    So the model must have been trained in training mode, been evaluated, and then be updated in eval mode.
    """

    kind = "eval_mode"

    def start(self) -> None:
        self._models = module_table()
        """A `_SinceTraining` for each model, by identity: the hash of a torchmetrics module changes."""

    def called(self, call: Call) -> None:
        if call.module.training:
            if call.is_training:
                self._models[call.module] = _SinceTraining()
        elif (since := self._models.get(call.module)) is not None:
            since.has_run = call.is_training and since.was_evaluated
            since.was_evaluated |= not call.is_training

    def before_update(self, optimizer: Optimizer) -> None:
        for model, since in list(self._models.items()):
            if not since.has_run or since.looks > _MOST_LOOKS:
                continue
            since.looks += 1
            updated = {id(each) for each in parameters_of(optimizer) if each.grad is not None}
            if updated.isdisjoint(map(id, model.parameters())):
                continue
            since.updates += 1
            since.has_run = False
            # With any part put back in training mode, the rest is in eval mode on purpose.
            if since.updates != _UPDATES or any(each.training for each in model.modules()):
                continue
            if harms := _harms(model, training=False):
                name = self.names.expression(model)
                self.report(
                    f"`{name}` is still in eval mode after its validation, so it trains while "
                    f"{listed(harms)}. Call `{name}.train()` after each validation."
                )


class TrainMode(Check):
    """A validation with dropout or BatchNorm in training mode.

    GANs, pseudo-labelling, Monte Carlo dropout and updates of BatchNorm's statistics call a model in training
    mode without gradients on purpose, and torch sees no difference. So the code around the call must read as
    a validation.
    """

    kind = "train_mode"

    def start(self) -> None:
        self._trained = module_table()
        self._lines: set[tuple[str, int]] = set()
        self._has_updated = False

    def after_update(self, optimizer: Optimizer) -> None:
        self._has_updated = True

    def called(self, call: Call) -> None:
        model = call.module
        if call.is_training:
            self._trained[model] = True
            return
        if not (model.training and self._has_updated and model in self._trained):
            return
        place = users_place()
        if place is None or (place.code.co_filename, place.line) in self._lines:
            return
        self._lines.add((place.code.co_filename, place.line))
        harms = _harms(model, training=True)
        if harms and _reads_as_validation(place):
            name = self.names.expression(model)
            self.report(
                f"`{name}` is evaluated in training mode ({line_of(place)}), so {listed(harms)}. "
                f"Call `{name}.eval()` before the validation, and `{name}.train()` after it.",
                step=self.steps.count + 1 if self.steps.is_complete else self.steps.count,
            )


def _harms(model: nn.Module, *, training: bool) -> list[str]:
    """Say what goes wrong in those layers of the model that are wrongly in this mode."""
    layers = [each for each in model.modules() if each.training == training]
    harms = []
    if any(isinstance(each, _DROPOUTS) and each.p > 0 for each in layers):
        harms.append("dropout adds noise" if training else "dropout is off")
    if any(is_batch_norm(each) and each.track_running_stats for each in layers):
        harms.append(
            "BatchNorm learns from the validation data" if training else "BatchNorm's statistics are frozen"
        )
    return harms


def _reads_as_validation(place: Frame) -> bool:
    """Judge by the words in the enclosing `with` block or function, and in its loop's header."""
    position = place_of(place)
    scope = position.scope if isinstance(position.scope, Function) else None
    block = next((each for each in reversed(position.blocks) if isinstance(each, ast.With)), scope)
    if block is None or _repeats_one_call(position, block):
        return False
    loops = [ast.unparse(loop.iter) for loop in position.loops[-1:] if isinstance(loop, ast.For)]
    text = "\n".join([scope.name if scope else "", *loops, ast.unparse(block)]).replace(".eval()", "")
    return bool(_HELD_OUT.search(text) and _SCORED.search(text) and not _ON_PURPOSE.search(text))


def _repeats_one_call(position: SourcePosition, block: ast.AST) -> bool:
    """Return whether a loop only repeats the call with the same arguments, as Monte Carlo dropout does."""
    call = position.node
    loop = next((each for each in reversed(position.nodes) if isinstance(each, _LOOPS)), None)
    if loop is None or not isinstance(call, ast.Call):
        return False
    is_inside_block = position.nodes.index(loop) > position.nodes.index(block)
    if not is_inside_block and getattr(loop, "body", None) != [block]:  # It may be the loop over epochs.
        return False
    names = [each for each in ast.walk(loop) if isinstance(each, ast.Name)]
    assigned = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    used = [each for argument in (*call.args, *call.keywords) for each in ast.walk(argument)]
    draws_a_batch = any(isinstance(each, ast.Call) and isinstance(each.func, ast.Name) for each in used)
    return not draws_a_batch and assigned.isdisjoint(each.id for each in used if isinstance(each, ast.Name))

"""A validation with dropout or BatchNorm in training mode.

GANs, pseudo-labelling, Monte Carlo dropout and updates of BatchNorm's statistics call a model in training
mode without gradients on purpose, and torch sees no difference. So the code around the call must read as a
validation.
"""

import ast
import re

from torch.optim import Optimizer

from torchdebug._introspect.frames import Frame
from torchdebug._introspect.source import Function, place_of
from torchdebug._introspect.weak import module_table
from torchdebug._util.text import listed
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check, mode_effects
from torchdebug.training.observers.findings.names import line_of, users_place

# Alone, `val` is often a value and `dev` a device.
_HELD_OUT = re.compile(
    r"(?i)(?<![a-z])((val|dev)(_|set|load|data)|(x|y|loss|acc|loader|dl)_?val\b"
    r"|valid(?!ity|_mask)|eval|test|held|holdout)"
)
_SCORED = re.compile(
    r"(?i)loss|criterion|entropy|correct|accura|(?<![a-z])accs?(?![a-z])|argmax|\.max\(|error"
)
_ON_PURPOSE = re.compile(r"(?i)\.train\(\)|(?<![a-z])mc(?![a-z])|monte|uncertain|\.(std|var)\(|pseudo")


class TrainMode(Check):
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
        elif model.training and self._has_updated and model in self._trained and (place := users_place()):
            if (line := (place.code.co_filename, place.line)) in self._lines:
                return
            self._lines.add(line)
            if (effects := mode_effects(model, training=True)) and _reads_as_validation(place):
                name = self.names.expression(model)
                harms = {
                    "dropout": "dropout adds noise",
                    "BatchNorm": "BatchNorm learns from the validation data",
                }
                self.report(
                    f"`{name}` is evaluated in training mode ({line_of(place)}), so "
                    f"{listed([harms[each] for each in effects])}. Call `{name}.eval()` before the "
                    f"validation, and `{name}.train()` after it.",
                    step=self.steps.count + self.steps.is_complete,
                )


def _reads_as_validation(place: Frame) -> bool:
    position = place_of(place)
    scope = position.scope if isinstance(position.scope, Function) else None
    block = next((each for each in reversed(position.blocks) if isinstance(each, ast.With)), scope)
    if block is None:
        return False
    loops = [ast.unparse(loop.iter) for loop in position.loops[-1:] if isinstance(loop, ast.For)]
    text = "\n".join([scope.name if scope else "", *loops, ast.unparse(block)]).replace(".eval()", "")
    return bool(_HELD_OUT.search(text) and _SCORED.search(text) and not _ON_PURPOSE.search(text))

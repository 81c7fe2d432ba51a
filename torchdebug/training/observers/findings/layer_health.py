"""Checks on the sampled statistics of the layers. Each needs two samples in a row that agree.

Deep healthy nets come close to each of these faults while they sit on their first plateau, so the limits
lie far out. Dead units and a collapsed output are symptoms, and go unsaid if their cause has been found.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from statistics import median

from torchdebug.reports.run import StepRecord
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.observers.findings.divergence import is_range_test
from torchdebug.training.observers.findings.zero_gradients import ZeroGradients
from torchdebug.training.state.layers import LayerRecord, LayerSample

_VANISHING_STEP = 5
_LEAST_DEPTH = 6
_VANISHED = 2e-4
_STARVED = 1e-3
_SLOWER = 1e-2
_SATURATING = frozenset({"Sigmoid", "Tanh", "Hardsigmoid", "Softsign"})

_DYING_STEPS = range(10, 301)
_LEAST_UNITS = 16
_LEAST_VALUES_OF_A_UNIT = 8
_DEAD = 0.9
_RISE_IN_DEAD = 0.5
_LEARNED = 0.8
_RECENT_STEPS = 5

_COLLAPSE_STEP = 30
_COLLAPSED = 1e-6
_NEARLY_COLLAPSED = 1e-4
_VARIED = 1e-2
_LEAST_BATCH = 4


class VanishingGradients(Check):
    """A gradient that shrinks from layer to layer, until the first ones no longer move.

    A head or a residual branch that starts near zero shrinks it at one place, and not steadily. Adam undoes
    the shrinking for as long as the gradient stays above its `eps`, and then the first layers do move.
    """

    kind = "vanishing_gradients"

    def layers_sampled(self, samples: Sequence[LayerSample]) -> None:
        if samples[-1].step < _VANISHING_STEP or self.has_found(ZeroGradients.kind):
            return
        for earlier, layers in _by_model(samples):
            stack = _fading_stack(layers)
            if stack and _fading_stack(earlier):
                self.report(_vanishing_message(stack, layers), samples[-1].step)
                return


def _fading_stack(layers: list[LayerRecord]) -> list[tuple[LayerRecord, float]]:
    """Return the layers up to the one with the largest gradient, with their norms, if it vanishes in them."""
    stack = [(each, each.grad_norm) for each in layers if each.has_matrix and each.grad_norm is not None]
    norms = [norm for _, norm in stack]
    if not norms or not all(map(math.isfinite, norms)):
        return []
    stack = stack[: norms.index(max(norms)) + 1]
    logs = [math.log(norm) for _, norm in stack if norm]  # The smallest may have underflowed.
    if len(logs) < _LEAST_DEPTH or logs[0] - logs[-1] > math.log(_VANISHED):
        return []
    rises = [late - early for early, late in pairwise(logs)]
    is_steady = median(rises) > 0 and max(map(abs, rises)) < (logs[-1] - logs[0]) / 2
    first = stack[0][0].update_ratio
    last = stack[-1][0].update_ratio
    is_stuck = first is not None and last is not None and first < _SLOWER * last
    return stack if is_steady and is_stuck else []


def _vanishing_message(stack: list[tuple[LayerRecord, float]], layers: list[LayerRecord]) -> str:
    reached = [(layer, norm) for layer, norm in stack if norm]
    first, least = reached[0]
    last, most = reached[-1]
    starved = list(takewhile(lambda pair: pair[1] < _STARVED * most, stack))
    factor = (most / least) ** (1 / (len(reached) - 1))
    activations = Counter(layer.type for layer in layers if layer.type in _SATURATING)
    if activations.total() >= len(stack) / 2:
        [(activation, _)] = activations.most_common(1)
        advice = f"at each {activation}: use ReLU or GELU, normalisation, or residual connections"
    else:
        advice = (
            "at each layer: initialise the weights with `nn.init.kaiming_normal_`, or add normalisation or "
            "residual connections"
        )
    victims = f"the first {len(starved)} layers hardly learn" if len(starved) > 1 else "it hardly learns"
    return (
        f"The gradient vanishes with depth: `{first.name}` gets {least / most:.0e} of what `{last.name}` "
        f"gets, so {victims}. It shrinks about {factor:.1f} times {advice}."
    )


class DyingUnits(Check):
    """A layer whose ReLU units nearly all stop firing early in a run, while the loss does not improve.

    Up to four fifths are silent on one batch in healthy nets, and more in some pretrained ones.
    """

    kind = "dying_units"

    def layers_sampled(self, samples: Sequence[LayerSample]) -> None:
        step = samples[-1].step
        if step not in _DYING_STEPS or len(samples) < 3 or self.state.log.findings:
            return
        at_first = _dead_shares(samples[0])
        before = _dead_shares(samples[-2])
        dying = [
            (name, share)
            for name, share in _dead_shares(samples[-1]).items()
            if min(share, before.get(name, 0)) >= max(_DEAD, at_first.get(name, 1) + _RISE_IN_DEAD)
        ]
        records = self.steps.history.records
        if dying and not _has_improved(records) and not is_range_test(records):
            name, share = dying[0]
            self.report(
                f"The units of `{name}` are dying: ReLU silences {share:.0%} of them for the whole batch, up "
                f"from {at_first[name]:.0%} in step {samples[0].step}, and silent units get no gradient. "
                "Lower the learning rate, scale the inputs, or use `LeakyReLU` or `GELU`.",
                step,
            )


def _dead_shares(sample: LayerSample) -> dict[str, float]:
    """Return the share of dead units by the layer's name, where there are enough values to tell."""
    shares = {}
    for layer in sample.layers:
        output = layer.output
        if output is None or output.dead is None or output.units < _LEAST_UNITS:
            continue
        if math.prod(output.shape) >= _LEAST_VALUES_OF_A_UNIT * output.units:
            shares[layer.name] = output.dead
    return shares


def _has_improved(records: Sequence[StepRecord]) -> bool:
    """A loss that is unknown or not positive counts as improved."""
    losses = [record.loss for record in records if record.loss is not None]
    return not losses or losses[0] <= 0 or median(losses[-_RECENT_STEPS:]) < _LEARNED * losses[0]


class CollapsedOutput(Check):
    """A model that is being trained, and gives the same output for samples that differ.

    It looks at the last layer with weights, as a healthy sigmoid after it can round to 1 for a whole batch.
    A head that starts at zero also gives one output for a while, but from inputs that differ.
    """

    kind = "collapsed_output"

    def layers_sampled(self, samples: Sequence[LayerSample]) -> None:
        step = samples[-1].step
        if step < _COLLAPSE_STEP or self.state.log.findings or is_range_test(self.steps.history.records):
            return
        for earlier, layers in _by_model(samples):
            names = _collapse(layers)
            if names and _collapse(earlier):
                varied, last = names
                self.report(
                    f"The output has collapsed: `{last}` gives the same output for every sample of the "
                    f"batch. The samples last differ clearly at `{varied}`. Lower the learning rate, scale "
                    "the inputs, or add normalisation or residual connections.",
                    step,
                )
                return


def _collapse(layers: list[LayerRecord]) -> tuple[str, str] | None:
    """If the output has collapsed, name the last layer that tells the samples apart, and the output layer."""
    weighted = [layer for layer in layers if layer.has_weights and layer.output is not None]
    if not weighted or not any(layer.update_ratio for layer in layers):
        return None
    last = weighted[-1]
    assert last.output is not None
    batch = last.output.shape[0] if last.output.shape else 0
    if batch < _LEAST_BATCH or last.type == "Embedding" or not _variation(last, batch) < _COLLAPSED:
        return None
    earlier = [layer for layer in layers[: layers.index(last)] if layer.output is not None]
    varied = [layer for layer in earlier if _variation(layer, batch) > _VARIED]
    if not varied or _variation(earlier[-1], batch) > _NEARLY_COLLAPSED:
        return None
    return varied[-1].name, last.name


def _variation(layer: LayerRecord, batch: int) -> float:
    """Return the output's spread across the batch, relative to its largest value. NaN if it is not known."""
    output = layer.output
    if output is None or output.batch_std is None or output.shape[0] != batch or not output.largest:
        return math.nan
    return output.batch_std / output.largest


def _by_model(samples: Sequence[LayerSample]) -> Iterator[tuple[list[LayerRecord], list[LayerRecord]]]:
    """Yield each model's layers in its last but one sample, and in the last. A GAN's may take turns."""
    for model in dict.fromkeys(layer.model for layer in samples[-1].layers):
        own = [[layer for layer in sample.layers if layer.model == model] for sample in samples]
        own = [layers for layers in own if layers]
        if len(own) > 1:
            yield own[-2], own[-1]

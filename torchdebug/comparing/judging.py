"""Deciding what differs, as the candidate's activations arrive, and putting it into words."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchdebug._introspect.layer_names import layer_name
from torchdebug._introspect.module_paths import module_at
from torchdebug.comparing import causes, gaps
from torchdebug.comparing.causes import Cause, dtype_name
from torchdebug.comparing.gaps import Gap
from torchdebug.comparing.layers import Layer
from torchdebug.comparing.measuring import (
    Match,
    Matcher,
    coarsest,
    gap_tolerance,
    is_reordered,
    layer_tolerance,
    uses_tf32,
)
from torchdebug.comparing.pairing import Pairing
from torchdebug.comparing.recording import Recording
from torchdebug.reports.diff import Difference, LayerPair

_REORDERED = Cause("order", "the values are the same but in another order. Check each reshape and transpose")
_UNEXPLAINED = Cause("unknown", "its weights are the same, so compare its code and its other arguments")
_OTHER_INDICES = Cause("indices", "the two look up other indices")


class Verdict(NamedTuple):
    expected: Tensor | None
    """The reference's tensor in the candidate's layout, if the candidate should go on with it."""
    differs: bool = False
    """For an output, by more than rounding. For an input, at all: rounding too adds up along a residual."""


def name_of(layer: Layer, role: str) -> str:
    name = layer_name(role, layer.path)
    if layer.columns is not None:
        return f"{name}[{layer.part}]"
    if layer.part == "out_proj":
        return f"{name}.out_proj"
    return f"{name}.in_proj[{layer.part}]" if layer.part else name


class Judge:
    """Compares each activation of the candidate with the reference's, and collects the differences."""

    def __init__(
        self, reference: Recording, candidate: Recording, pairing: Pairing, mask: Tensor | None
    ) -> None:
        self.differences: list[Difference] = []
        self.pairs: list[LayerPair] = []
        self._reference = reference
        self._candidate = candidate
        self._pairing = pairing
        self._matcher = Matcher(mask)
        self._dtype = self._rounding([*reference.layers, *candidate.layers])
        self._previous: Layer | None = None
        """The candidate's last layer whose output could be compared."""
        self._uncompared: set[Layer] = set()
        """The layers of both models whose outputs could not. They count as part of a gap."""
        self._input_errors: dict[Layer, float] = {}
        self._reordered_inputs: set[Layer] = set()
        self._faulty_calls: set[tuple[str, int]] = set()
        self._is_spoilt = False
        """A layer that differs could not be given the reference's output, so the next input will differ."""

    def check_input(self, layer: Layer, actual: Tensor) -> Verdict:
        expected = self._pairing.partners[layer].input
        tolerance = 0.0 if layer.takes_indices else gap_tolerance(self._dtype)
        match = None if expected is None else self._matcher.match(expected, actual, tolerance)
        if expected is None or match is None:
            return Verdict(None)
        differs = match.error > tolerance
        if differs and is_reordered(expected, actual, tolerance):
            self._reordered_inputs.add(layer)  # Its output will tell whether the layer expects that order.
            return Verdict(None)
        if match.layout.swaps_equal_sizes:
            self._reordered_inputs.add(layer)
        self._input_errors[layer] = match.error
        if layer.takes_indices and differs:
            self._add_gap(layer, _OTHER_INDICES, match.error)
            self._faulty_calls.add((layer.path, layer.call))
            return Verdict(None)  # The reference's indices may be out of this layer's range.
        if not layer.takes_indices:
            self._check_gap(layer, expected, actual, match)
        return Verdict(match.layout.to_candidate(expected), match.error > 0)

    def check_output(self, layer: Layer, actual: Tensor) -> Verdict:
        partner = self._pairing.partners[layer]
        tolerance = layer_tolerance(self._rounding([layer, partner]))
        if layer not in self._input_errors and not layer.takes_indices:
            tolerance = max(tolerance, gap_tolerance(self._dtype))
        match = self._matcher.match(partner.output, actual, tolerance)
        # Ports of rotary attention reorder the features of q and k. If that is wrong, a later input differs.
        if match and match.error > tolerance and is_reordered(partner.output, actual, tolerance):
            match = None
        error = None if match is None else match.error
        differs = error is not None and error > tolerance
        self._check_layer(layer, actual, error, differs)
        if differs and self.differences and self.differences[-1].kind == "order":
            # Go on in the reference's order, or every later layer would differ too.
            match = self._matcher.match(partner.output, actual, tolerance, strict=True)
        names = (name_of(layer, "candidate"), name_of(partner, "reference"))
        self.pairs.append(LayerPair(*names, error, self._input_errors.get(layer), tolerance))
        if match is None:
            self._uncompared |= {layer, partner}
            return Verdict(None)
        self._previous = layer
        return Verdict(match.layout.to_candidate(partner.output), differs)

    def check_end(self, outputs: dict[str, Tensor]) -> None:
        """Compare what the candidate returned, to find a fault after its last paired layer."""
        worst = max(self._match_outputs(outputs), key=lambda each: each[2].error, default=None)
        if worst is None:
            if outputs or self._reference.outputs:
                shapes = f"{_shapes(outputs)}, and the reference {_shapes(self._reference.outputs)}"
                self._add_gap(None, Cause("shape", f"the candidate returns {shapes}"), None)
        else:
            self._check_gap(None, *worst)

    def output_error(self) -> float | None:
        """Return how far apart the outputs are when each model runs by itself."""
        errors = [match.error for _, _, match in self._match_outputs(self._candidate.outputs)]
        return max(errors, default=None)

    def _match_outputs(self, outputs: dict[str, Tensor]) -> Iterator[tuple[Tensor, Tensor, Match]]:
        """Pair each tensor of the smaller output with its namesake, or else with the closest to it."""
        references = self._reference.outputs
        tolerance = gap_tolerance(self._dtype)
        if _sizes(references) == _sizes(outputs):
            choices = [[(path, path)] for path in outputs]
        elif len(outputs) <= len(references):
            choices = [[(other, path) for other in references] for path in outputs]
        else:
            choices = [[(path, other) for other in outputs] for path in references]
        for paths in choices:
            found = []
            for left, right in paths:
                match = self._matcher.match(references[left], outputs[right], tolerance, strict=True)
                if match is not None:
                    found.append((references[left], outputs[right], match))
            if found:
                yield min(found, key=lambda each: each[2].error)

    def _rounding(self, layers: list[Layer]) -> torch.dtype:
        """Return the dtype whose rounding these layers have."""
        dtypes = [tensor.dtype for layer in layers for tensor in (layer.weight, layer.output)]
        for layer in layers:
            is_cudnn = layer.weight.dim() > 2 or isinstance(layer.module, nn.RNNBase)
            if uses_tf32(layer.weight.device, is_cudnn=is_cudnn):
                dtypes.append(torch.float16)
        return coarsest(dtypes)

    def _check_layer(self, layer: Layer, actual: Tensor, error: float | None, differs: bool) -> None:
        partner = self._pairing.partners[layer]
        # A layer that fuses projections is reported once. Its first fault may spoil its other outputs.
        if (layer.path, layer.call) in self._faulty_calls:
            return
        name = name_of(layer, "candidate")
        partner_name = name_of(partner, "reference")
        other = "the reference" if partner_name == name or not partner.path else partner_name
        epsilon = causes.other_epsilon(partner.module, layer.module)
        if epsilon:
            key, value, expected = epsilon
            text = f"{name} has {key}={value:g}; {other} has {expected:g}."
            self._add(Difference("eps", name, partner_name, error, text))
        cause = self._layer_cause(layer, actual, error, differs)
        if cause is None and (epsilon or not differs):
            return
        self._faulty_calls.add((layer.path, layer.call))
        if error is None:
            self._is_spoilt = True
        if cause is None and layer in self._reordered_inputs:
            self._add_gap(layer, _REORDERED, error)
        elif cause is None and layer not in self._input_errors:
            self._add_gap(layer, gaps.in_modules(*self._gaps(layer)), error)
        else:
            cause = cause or _UNEXPLAINED
            text = f"{name} differs from {other} on the same input: {cause.text}."
            self._add(Difference(cause.kind, name, partner_name, error, text))

    def _layer_cause(self, layer: Layer, actual: Tensor, error: float | None, differs: bool) -> Cause | None:
        partner = self._pairing.partners[layer]
        if differs:
            cause = causes.in_weights(partner, layer) or causes.in_range(partner.output, actual)
            if cause or causes.other_epsilon(partner.module, layer.module):
                return cause
            if cause := causes.in_behaviour(partner, layer):
                return cause
        elif error is None or self._dtype != torch.float32:
            # The outputs cannot be compared, or rounding could hide a small weight that is missing.
            is_comparable = type(layer.module) is type(partner.module) and error != 0
            cause = causes.in_weights(partner, layer) if is_comparable else None
            if cause and cause.kind in ("unloaded", "transposed"):
                return cause
        is_odd_one_out = self._reference.model.dtype == self._candidate.model.dtype
        if layer.weight.dtype != partner.weight.dtype and is_odd_one_out:
            dtypes = (
                f"{dtype_name(layer.weight.dtype)}, and the reference in {dtype_name(partner.weight.dtype)}"
            )
            return Cause("dtype", f"it computes in {dtypes}")
        return None

    def _unexplained_gap(self, partner: Layer | None) -> Cause:
        text = "compare the code that runs there"
        earlier = self._layers_before(self._pairing.reference, partner)
        paired = [each for each in earlier if self._bounds_a_gap(each)]
        if paired and paired[-1] is not self._partner(self._previous):
            name = name_of(paired[-1], "reference")
            text += f". The reference has another order of calls, with {name} just before"
        return Cause("unknown", text)

    def _check_gap(self, layer: Layer | None, expected: Tensor, actual: Tensor, match: Match) -> None:
        """Look at the code before `layer`, or before the end."""
        if self._is_spoilt:
            self._is_spoilt = False
            return
        if match.error <= torch.finfo(self._dtype).eps:
            return
        both = self._gaps(layer)
        earlier = [each.output for each in self._layers_before(self._pairing.reference, self._partner(layer))]
        # Another GELU or eps can pass for rounding, so these two are sought within the tolerance too.
        cause = gaps.in_activation(earlier[-2:], expected, match.layout.to_reference(actual))
        cause = cause or gaps.in_epsilons(*both)
        tolerance = gap_tolerance(self._dtype)
        if cause is None:
            if match.error <= tolerance:
                return
            if is_reordered(expected, actual, tolerance):
                cause = _REORDERED
            else:
                cause = causes.in_range(expected, actual) or gaps.in_modules(*both)
        self._add_gap(layer, cause, match.error)

    def _gaps(self, layer: Layer | None) -> tuple[Gap, Gap]:
        reference = self._gap(self._reference, self._pairing.reference, self._partner(layer))
        return reference, self._gap(self._candidate, self._pairing.candidate, layer)

    def _gap(self, recording: Recording, layers: list[Layer], end: Layer | None) -> Gap:
        """Collect what a model ran from its last paired layer up to `end`, or up to its own end."""
        model = recording.model
        modules = dict(recording.modules_after if end is None else end.modules_before)
        is_random = recording.is_random_after if end is None else end.is_random_before
        unpaired: list[str] = []
        for layer in reversed(self._layers_before(layers, end)):
            if self._bounds_a_gap(layer):
                break
            if layer not in self._pairing.partners:
                unpaired.insert(0, name_of(layer, model.role))
            modules = layer.modules_before | modules
            is_random = is_random or layer.is_random_before or layer.is_random_inside
        if end is not None:
            path = end.path.rpartition(".")[0]
            modules[path] = module_at(model.module, path) or model.module
        end_path = "" if end is None else end.path
        return Gap(model.role, model.module, modules, list(dict.fromkeys(unpaired)), is_random, end_path)

    def _bounds_a_gap(self, layer: Layer) -> bool:
        return layer in self._pairing.partners and layer not in self._uncompared

    def _partner(self, layer: Layer | None) -> Layer | None:
        return None if layer is None else self._pairing.partners[layer]

    @staticmethod
    def _layers_before(layers: list[Layer], end: Layer | None) -> list[Layer]:
        return layers if end is None else layers[: layers.index(end)]

    def _add_gap(self, layer: Layer | None, cause: Cause | None, error: float | None) -> None:
        start = "the input" if self._previous is None else name_of(self._previous, "candidate")
        end = "the output" if layer is None else name_of(layer, "candidate")
        partner = self._partner(layer)
        other = "the output" if partner is None else name_of(partner, "reference")
        if cause is None and any(each.kind == "mode" for each in self.differences):
            return  # What dropout changed may be read again far away, as by a decoder.
        cause = cause or self._unexplained_gap(partner)
        where = "" if other == end else f" ({other})"
        text = f"The models part ways between {start} and {end}{where}: {cause.text}."
        self._add(Difference(cause.kind, end, other, error, text, after=start))

    def _add(self, difference: Difference) -> None:
        """Note a difference, unless it is one that is noted already and has only shown again."""
        for earlier in self.differences:
            if earlier.kind == difference.kind:
                is_called_again = (earlier.layer, earlier.after) == (difference.layer, difference.after)
                if is_called_again or difference.kind in ("mode", "overflow"):
                    return
        self.differences.append(difference)


def _shapes(outputs: dict[str, Tensor]) -> str:
    first = next(iter(outputs.values()), None)
    return "no tensor" if first is None else f"the shape {list(first.shape)}"


def _sizes(outputs: dict[str, Tensor]) -> dict[str, int]:
    return {path: tensor.numel() for path, tensor in outputs.items()}

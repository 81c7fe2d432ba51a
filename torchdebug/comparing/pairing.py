"""Matching the candidate's layers with the reference's: by name, by weights, and then by order."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from difflib import SequenceMatcher
from itertools import accumulate, pairwise, permutations

import torch
from torch import Tensor

from torchdebug.comparing.layers import Layer, is_plain
from torchdebug.comparing.measuring import BLOCK, coarsest

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FUSED_COUNTS = (3, 2)

_Key = Callable[[Layer], Hashable]


def checksum(weight: Tensor, dtype: torch.dtype) -> tuple[int, int]:
    """Return the count of values, and the sum of their bits in `dtype`. Their order changes neither."""
    if not is_plain(weight) or not weight.is_floating_point():
        return weight.numel(), 0
    weight = torch.atleast_1d(weight.detach())
    if weight.dim() == 2 and weight.stride(0) == 1:
        weight = weight.T  # Reading in the order of memory is several times faster.
    blocks = weight.split(max(1, BLOCK // weight[0].numel()))
    sums = [block.to(dtype).view(_INTEGERS[dtype.itemsize]).sum() for block in blocks]
    return weight.numel(), int(torch.stack(sums).sum())


class Pairing:
    """The layers of both models in their order of calls, with fused projections split, and their pairs."""

    def __init__(self, reference: list[Layer], candidate: list[Layer]) -> None:
        self.reference = list(reference)
        self.candidate = list(candidate)
        self.partners: dict[Layer, Layer] = {}
        """Each pair is here both ways round."""
        self._dtype = coarsest(layer.weight.dtype for layer in (*reference, *candidate))
        self._checksums: dict[Layer, tuple[int, int]] = {}

        if len(reference) != len(candidate) and (_is_undivided(reference) or _is_undivided(candidate)):
            return
        # Names that agree only in part may do so by chance, as the numbers in two `Sequential`s do.
        if set(map(_name, reference)) == set(map(_name, candidate)):
            self._pair_equal(_name)
        self._pair_equal(self._weight)
        self._split_fused(self.reference, self.candidate)
        self._split_fused(self.candidate, self.reference)
        self._pair_neighbours(self._weight)
        self._pair_equal(_name_and_size)
        self._pair_neighbours(_size)
        self._pair_in_order()
        self._pair_equal(_size)
        self._pair_neighbours(_class_and_shape)  # One model may norm every token, and the other only one.

    def unpaired(self, layers: list[Layer]) -> list[Layer]:
        return [layer for layer in layers if layer not in self.partners]

    def _pair(self, one: Layer, other: Layer) -> None:
        self.partners[one] = other
        self.partners[other] = one

    def _checksum(self, layer: Layer) -> tuple[int, int]:
        if layer not in self._checksums:
            self._checksums[layer] = checksum(layer.weight, self._dtype)
        return self._checksums[layer]

    def _weight(self, layer: Layer) -> Hashable:
        return self._checksum(layer), layer.takes_indices

    def _pair_equal(self, key: _Key) -> None:
        """Pair the layers that have the same key, where that leaves no doubt."""
        groups: dict[Hashable, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
        for side, layers in enumerate((self.reference, self.candidate)):
            for layer in self.unpaired(layers):
                groups[key(layer)][side].append(layer)
        for references, candidates in groups.values():
            if len(references) != len(candidates):
                continue
            # Equal matrices are one layer called again. Equal vectors may be norms that are all new.
            if len(references) == 1 or references[0].weight.dim() > 1:
                for one, other in zip(references, candidates, strict=True):
                    self._pair(one, other)

    def _pair_neighbours(self, key: _Key) -> None:
        """Pair layers with the same key that come right after a pair, or right before one."""
        for step in (1, -1):
            following = dict(pairwise(self.reference[::step]))
            for known, layer in pairwise(self.candidate[::step]):
                if known not in self.partners or layer in self.partners:
                    continue
                other = following.get(self.partners[known])
                if other is not None and other not in self.partners and key(other) == key(layer):
                    self._pair(layer, other)

    def _pair_in_order(self) -> None:
        references = self.unpaired(self.reference)
        candidates = self.unpaired(self.candidate)
        matcher = SequenceMatcher(
            a=list(map(_size, references)), b=list(map(_size, candidates)), autojunk=False
        )
        for first, other_first, length in matcher.get_matching_blocks():
            for offset in range(length):
                self._pair(references[first + offset], candidates[other_first + offset])

    def _split_fused(self, layers: list[Layer], others: list[Layer]) -> None:
        """Split each of `layers` that does the work of several `others`, such as q, k and v."""
        for fused in self.unpaired(layers):
            if not fused.is_projection:
                continue
            pieces = self._find_pieces(fused, self.unpaired(others))
            if pieces:
                parts = [fused.projection(start, stop) for start, stop in _bounds(pieces)]
                index = layers.index(fused)
                layers[index : index + 1] = parts
                for part, piece in zip(parts, pieces, strict=True):
                    self._pair(part, piece)

    def _find_pieces(self, fused: Layer, others: list[Layer]) -> tuple[Layer, ...]:
        """Return the layers whose weights, stacked in this order, stand for those of `fused`."""
        groups = list(_groups_as_large_as(fused, others))
        known: dict[tuple[int, int], tuple[int, int]] = {}

        def matches(pieces: tuple[Layer, ...]) -> int:
            for start, stop in _bounds(pieces):
                if (start, stop) not in known:
                    known[start, stop] = checksum(fused.weight[start:stop], self._dtype)
            both = zip(_bounds(pieces), pieces, strict=True)
            return len([piece for bounds, piece in both if known[bounds] == self._checksum(piece)])

        for group in groups:
            best = max(permutations(group), key=matches)
            if matches(best):
                return best
        if not groups or _size(fused) in map(_size, others):
            return ()
        # No piece has the same weights. Either none was loaded, or they are interleaved and cannot be cut.
        is_interleaved = sum(self._checksum(piece)[1] for piece in groups[0]) == self._checksum(fused)[1]
        return () if is_interleaved else groups[0]


def _is_undivided(layers: list[Layer]) -> bool:
    """Whether the model holds all its weights itself, so that no one layer of another does its work."""
    return len(layers) == 1 and not layers[0].path


def _name(layer: Layer) -> Hashable:
    return layer.path, layer.part, layer.call


def _size(layer: Layer) -> Hashable:
    # Positions are looked up for each row of the batch by some models, and once by others.
    outputs = None if layer.takes_indices else layer.output.numel()
    return layer.weight.numel(), outputs


def _class_and_shape(layer: Layer) -> Hashable:
    return type(layer.module).__name__, layer.weight.shape


def _name_and_size(layer: Layer) -> Hashable:
    is_numbered = layer.path.rpartition(".")[2].isdigit()
    return layer if is_numbered else (_name(layer), _size(layer))


def _groups_as_large_as(fused: Layer, layers: list[Layer]) -> Iterator[tuple[Layer, ...]]:
    """Yield runs of projections that read one input, and together have the shape of `fused`."""
    rows, columns = fused.weight.shape
    layers = [layer for layer in layers if layer.is_projection and layer.weight.size(1) == columns]
    for start in range(len(layers)):
        for count in _FUSED_COUNTS:
            group = tuple(layers[start : start + count])
            has_one_input = len({layer.source for layer in group}) == 1
            if len(group) == count and has_one_input and sum(len(layer.weight) for layer in group) == rows:
                yield group


def _bounds(pieces: tuple[Layer, ...]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate((len(piece.weight) for piece in pieces), initial=0)))

"""Recognises a language model by its data: the labels are the tokens that it embeds, moved along."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from torchdebug._introspect.tensors import tensors_in
from torchdebug._torch_private.graph import next_number
from torchdebug._torch_private.loss_calls import LossCall
from torchdebug._torch_private.training import Backward
from torchdebug.training.events import Call
from torchdebug.training.observers.findings.check import Check
from torchdebug.watched.readable import is_plain

_LAST_BACKWARD = 64
_LONGEST_SHIFT = 2
_LEAST_LENGTH = 4
_LEAST_EVIDENCE = 8
# An encoder and a decoder may share an embedding. More calls than that mean a decoder that goes step by step.
_MOST_CALLS = 2


@dataclass(frozen=True)
class Alignment:
    """Tokens and their labels, on the host. Both have a sequence in each row; labels may lack the last."""

    tokens: Tensor
    labels: Tensor
    ignore_index: int
    shift: int
    """The label of position `t` is the token at `t + shift`."""
    counts_all: bool
    """See `LossCall`."""
    embedding: int
    """The number of the autograd node that embedded the tokens."""

    @property
    def is_counted(self) -> Tensor:
        return self.labels != self.ignore_index


class TokenCheck(Check):
    """The base of the checks that need `alignment`, which is set from a sampled loss until its backward."""

    def start(self) -> None:
        self.alignment: Alignment | None = None
        self.losses = 0
        """The number of cross-entropies since the last backward."""
        self._embedded: list[tuple[Tensor, int]] = []
        self._calls: Counter[int] = Counter()

    def layer_called(self, call: Call) -> None:
        if not isinstance(call.module, nn.Embedding):
            return
        self._calls[id(call.module)] += 1
        tokens = next(tensors_in((call.args, call.kwargs), 2), None)
        if is_plain(tokens) and tokens.dim() == 2 and self._calls[id(call.module)] <= _MOST_CALLS:
            self._embedded.append((tokens.to("cpu", copy=True), next_number()))

    def loss_called(self, call: LossCall) -> None:
        if call.ignore_index is None:
            return
        self.losses += 1
        is_judged = self._embedded and max(self._calls.values()) <= _MOST_CALLS
        if is_judged and is_plain(call.target) and not call.target.is_floating_point():
            labels = call.target.to("cpu", copy=True).flatten()
            found = [
                Alignment(rows, columns, call.ignore_index, shift, call.counts_all, node)
                for tokens, node in reversed(self._embedded)
                for rows, columns in _layouts(tokens, labels)
                if (shift := _shift(rows, columns, call.ignore_index))
            ]
            self.alignment = min(found, key=lambda each: each.shift, default=self.alignment)
        self._embedded = []
        self._calls = Counter()

    def after_backward(self, backward: Backward) -> None:
        self.is_done = self.steps.backwards >= _LAST_BACKWARD
        self.rewound()

    def rewound(self) -> None:
        TokenCheck.start(self)


def _layouts(tokens: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each way to give both a sequence in each row. Either may have had the sequence first."""
    for sequences in (tokens, tokens.T):
        rows, whole = sequences.shape
        for length in (whole, whole - 1):
            if length >= _LEAST_LENGTH and len(labels) == rows * length:
                yield sequences, labels.view(rows, length)
                yield sequences, labels.view(length, rows).T


def _shift(tokens: Tensor, labels: Tensor, ignore_index: int) -> int | None:
    """Return the least shift of the tokens that gives every label that counts, if there is one."""
    for shift in range(_LONGEST_SHIFT + 1):
        length = min(labels.shape[1], tokens.shape[1] - shift)
        wanted = labels[:, :length]
        is_counted = wanted != ignore_index
        if not (tokens[:, shift : shift + length] == wanted)[is_counted].all():
            continue
        # Where a token repeats, as in padding, any shift would match.
        evidence = (tokens[:, :length] != wanted)[is_counted].sum()
        return shift if evidence >= _LEAST_EVIDENCE else None
    return None

"""Checks of a language model's labels."""

from torchdebug.training.observers.findings.check import SampledBackward
from torchdebug.training.observers.findings.tokens import Alignment, TokenCheck

_BATCHES = 2
_LEAST_PADDING = 0.25
_LEAST_AT_THE_ENDS = 0.8
_LEAST_VOCABULARY = 4


class ShiftedTwice(TokenCheck):
    """Labels that are two tokens ahead of the inputs.

    Models that predict several tokens at once have such labels too, but a loss for each distance.
    """

    kind = "shifted_twice"

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        if self.alignment is None:
            return
        self.is_done = True
        if self.alignment.shift == 2 and self.losses == 1:
            self.report(
                "The labels are shifted twice, so each position learns to predict the token after the next "
                "one. Shift them once. A Hugging Face model does that itself: give it `labels=input_ids`."
            )


class PaddingInLoss(TokenCheck):
    """A loss that counts the padding of a language model's sequences.

    Padding is a token that fills the ends of the rows, and hardly occurs between them. It may double as the
    end of a text, which should be learned, so only padding that follows padding counts. A loss with weights
    or with no reduction may be masked in another way.
    """

    kind = "padding_in_loss"

    def start(self) -> None:
        super().start()
        self._batches = 0

    def before_sampled_backward(self, sampled: SampledBackward) -> None:
        alignment = self.alignment
        if alignment is None or not alignment.counts_all:
            return
        counted = alignment.labels[alignment.is_counted]
        if len(counted.unique()) < _LEAST_VOCABULARY:
            return
        token = int(counted.mode().values)
        share = _count_padding(alignment, token) / len(counted)
        if share < _LEAST_PADDING:
            return
        self._batches += 1
        if self._batches == _BATCHES:
            self.report(
                f"The loss counts padding: {share:.0%} of this batch's labels are the padding token {token}, "
                "so the loss looks low while the model learns to pad. Set those labels to "
                f"{alignment.ignore_index}, which the loss ignores."
            )


def _count_padding(alignment: Alignment, token: int) -> int:
    """Return how often `token` is the label of itself at the ends of rows; or 0 if it is a common token."""
    labels = alignment.labels
    is_token = labels == token
    is_blank = is_token | ~alignment.is_counted
    is_leading = is_blank.cumprod(1).bool()
    is_trailing = is_blank.flip(1).cumprod(1).flip(1).bool()
    at_the_ends = is_token & (is_leading | is_trailing)
    if at_the_ends.sum() < _LEAST_AT_THE_ENDS * is_token.sum():
        return 0
    follows_itself = alignment.tokens[:, : labels.shape[1]] == token
    return int((at_the_ends & follows_itself).sum())

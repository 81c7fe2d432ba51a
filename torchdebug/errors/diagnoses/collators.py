"""Diagnoses for rows that a collator or a tokenizer of transformers cannot make into a tensor."""

import re
from collections.abc import Iterator

from torchdebug._introspect.peek import entries, is_a
from torchdebug._introspect.values import brief, length_of, type_name
from torchdebug._util.describe import is_tensor
from torchdebug.errors.failure import Failure, shape_of

_COLLATORS = "transformers.data.data_collator"
_LABELS = ("labels", "label")
_PADDED = ("input_ids", "attention_mask", "token_type_ids")
_IN_A_WORKER = re.compile(
    r"DataLoader worker.*expected sequence of length (\d+) at dim 1 \(got (\d+)\)"
    r".*features \(`(\w+)` in this",
    re.DOTALL,
)
_PAD_LABELS = (
    "As the `data_collator`, pass DataCollatorForSeq2Seq(tokenizer) if the labels are text to generate, or "
    "DataCollatorForTokenClassification(tokenizer) if they are a class for each token."
)


def diagnose(failure: Failure) -> Iterator[str]:
    if frame := failure.inside("transformers.tokenization_utils_base", "convert_to_tensors"):
        rows = [row for _, row in entries(frame.locals.get("value"))]
        yield from _after_padding(failure, frame.locals.get("key"), rows)
    elif frame := failure.inside(_COLLATORS, "torch_default_data_collator"):
        samples = [dict(entries(sample)) for _, sample in entries(frame.locals.get("features"))]
        yield from _without_padding(frame.locals.get("k"), samples)
    elif found := _IN_A_WORKER.search(failure.message):
        first, other, key = found.groups()
        if key in _LABELS:
            yield f"The collator does not pad `{key}`, whose rows have lengths {first} and {other}."
            yield _PAD_LABELS


def _after_padding(failure: Failure, key: object, rows: list[object]) -> Iterator[str]:
    if rows and type(rows[0]) is str:
        advice = "Map each class to an integer." if key in _LABELS else "Remove that column from the dataset."
        yield f"`{key}` holds text, such as {brief(rows[0])}, which cannot become a tensor. {advice}"
        return
    lengths = _differing_lengths(rows)
    if lengths is None:
        return
    if key in _PADDED:
        yield f"The rows of `{key}` have {lengths}. Tokenize with padding=True and truncation=True."
        return
    receivers = (frame.receiver for frame in failure.frames if frame.runs(_COLLATORS))
    collator = next((type_name(each) for each in receivers if each is not None), "The tokenizer")
    yield f"{collator} does not pad `{key}`, whose rows have {lengths}."
    if key not in _LABELS:
        yield "Remove that column from the dataset, or pad it in a collator of your own."
    elif collator == "DataCollatorForLanguageModeling":
        yield (
            f"It makes the labels from `input_ids` itself, so remove the `{key}` column. "
            "To keep labels of your own, such as with a masked prompt, use DataCollatorForSeq2Seq(tokenizer)."
        )
    else:
        yield _PAD_LABELS


def _without_padding(key: object, samples: list[dict[object, object]]) -> Iterator[str]:
    lengths = _differing_lengths([sample.get(key) for sample in samples])
    if lengths is None:
        return
    yield f"The default collator does not pad `{key}`, whose rows have {lengths}."
    if _differing_lengths([sample.get("labels") for sample in samples]):
        yield _PAD_LABELS
    elif key in _PADDED:
        yield "As the `data_collator`, pass DataCollatorWithPadding(tokenizer)."


def _differing_lengths(rows: list[object]) -> str | None:
    """Return words such as `lengths 3 to 9`, if every row has a length and they are not all the same."""
    lengths = set()
    for row in rows:
        if is_tensor(row) and shape_of(row):
            lengths.add(shape_of(row)[0])
        elif is_a(row, list, tuple):
            lengths.add(length_of(row) or 0)
        else:
            return None
    return f"lengths {min(lengths)} to {max(lengths)}" if len(lengths) > 1 else None

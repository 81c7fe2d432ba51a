"""The usual mistakes with the models and the Trainer of Hugging Face's transformers."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from torchdebug._introspect.peek import attribute, entries, first_value, is_a
from torchdebug._introspect.values import type_name
from torchdebug._util.describe import is_tensor
from torchdebug._util.text import listed
from torchdebug.errors.diagnoses import labels
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.variables import values_in

_OUTPUTS = ("logits", "last_hidden_state")


def diagnose(failure: Failure) -> Iterator[str]:
    if "did not return a loss" in failure.message:
        yield from _no_loss(failure)
    elif isinstance(failure.error, TypeError | AttributeError):
        yield from _output_object(failure)
    elif failure.inside("transformers"):
        yield from list(_too_long(failure)) or _unknown_token(failure)


def is_model_output(value: object) -> bool:
    return is_a(value, dict) and any(kind.__name__ == "ModelOutput" for kind in type(value).__mro__)


def _no_loss(failure: Failure) -> Iterator[str]:
    frame = failure.inside("transformers.trainer", "compute_loss")
    if frame is None:
        return
    received = [key for key, _ in entries(frame.locals.get("inputs"))]
    if not any(key == "logits" for key, _ in entries(frame.locals.get("outputs"))):
        if "last_hidden_state" in failure.message:
            yield "This model has no head, so it computes no loss. Load it with an AutoModelFor... class."
    elif "labels" not in received:
        columns = _columns(attribute(frame.receiver, "train_dataset"))
        if "labels" in columns:
            yield (
                "The dataset has `labels`, but the batch does not. "
                "The model's `forward` must take `labels` and return a `loss`, and a collator must keep them."
            )
            return
        yield "The model needs `labels` to compute a loss, and the batch has none."
        dropped = [f"`{column}`" for column in columns if column not in received]
        if re.search("(Causal|Masked)LM|LMHead", type_name(frame.locals.get("model"))):
            yield "For a language model, pass DataCollatorForLanguageModeling as the `data_collator`."
        elif dropped:
            yield (
                f"The Trainer dropped {listed(dropped)} from the dataset. "
                "Rename the column that holds the targets to `labels`."
            )
        else:
            yield "Add a `labels` column."


def _columns(dataset: Any) -> list[object]:
    if type(dataset).__module__.startswith("datasets."):
        return list(dataset.column_names or ())
    return [key for key, _ in entries(first_value(dataset))]


def _output_object(failure: Failure) -> Iterator[str]:
    values = [getattr(failure.error, "obj", None)]
    values += values_in(failure.place.expressions, failure.scope).values()
    if failure.frames:
        values += failure.frames[-1].locals.values()
    outputs = (each for each in values if is_model_output(each) and type_name(each) in failure.message)
    output = next(outputs, None)
    wanted = getattr(failure.error, "name", None)
    if output is None or (wanted and not hasattr(torch.Tensor, wanted)):
        return
    fields = [key for key, _ in entries(output)]
    choices = ("loss",) if wanted in ("backward", "item") else _OUTPUTS
    if field := next((field for field in choices if field in fields), None):
        yield f"The model returns a {type_name(output)}, not a tensor. Use its `.{field}`."


def _too_long(failure: Failure) -> Iterator[str]:
    # Models with rotary positions take longer sequences, and fail elsewhere if at all.
    if not failure.calls or not re.search(r"embeddings$|wpe$|embed_positions$", failure.calls[-1].path):
        return
    if failure.calls[-1].path.endswith(("word_embeddings", "token_type_embeddings")):
        return
    for call in failure.calls:
        config = attribute(call.module, "config")
        ids = call.arguments.get("input_ids")
        sizes = (attribute(config, name) for name in ("max_position_embeddings", "n_positions"))
        most = next((size for size in sizes if type(size) is int), None)
        if most and attribute(config, "model_type") in ("roberta", "xlm-roberta", "camembert"):
            most -= 2  # Their positions start after the padding index.
        length = shape_of(ids)[-1] if is_tensor(ids) else 0
        if most and length > most:
            yield (
                f"The sequences have {length} tokens, but the model has positions for only {most}. "
                f"Tokenize with truncation=True, max_length={most}."
            )
            return


def _unknown_token(failure: Failure) -> Iterator[str]:
    call = failure.layer
    if call and re.search(r"(word_embeddings|wte|embed_tokens|shared)$", call.path):
        for sentence in labels.out_of_range(failure):
            yield sentence
            if "index -" not in sentence:
                yield (
                    "If you added tokens, such as one for padding, call "
                    "`model.resize_token_embeddings(len(tokenizer))`. "
                    "Otherwise the tokenizer is another model's."
                )

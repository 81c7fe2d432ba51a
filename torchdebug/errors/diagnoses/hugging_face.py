"""The usual mistakes with the models and the Trainer of Hugging Face's transformers."""

import inspect
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

from torchdebug._introspect.peek import UNKNOWN, attribute, entries, first_value, is_a
from torchdebug._introspect.values import length_of, type_name
from torchdebug._util.describe import describe_tensor, is_tensor
from torchdebug._util.interpreter import is_library_file
from torchdebug._util.text import listed
from torchdebug.errors.diagnoses import labels
from torchdebug.errors.failure import Failure, shape_of, squeezed
from torchdebug.errors.variables import values_in

_OUTPUTS = ("logits", "last_hidden_state")
_OLD_SIGNATURE = re.compile(r"(\w+)\(\) (?:got an unexpected keyword argument '(\w+)'|takes .* positional)")
_ONE_LABEL = '`model.config.problem_type = "single_label_classification"`'


def diagnose(failure: Failure) -> Iterator[str]:
    if "did not return a loss" in failure.message:
        yield from _no_loss(failure)
    elif "if no padding token is defined" in failure.message:
        yield from _no_padding_token(failure)
    elif isinstance(failure.error, TypeError | AttributeError):
        yield from _output_object(failure)
    elif failure.inside("transformers"):
        yield from list(_other_loss(failure)) or list(_too_long(failure)) or _unknown_token(failure)


def is_model_output(value: object) -> bool:
    return is_a(value, dict) and any(kind.__name__ == "ModelOutput" for kind in type(value).__mro__)


def old_signature(failure: Failure) -> Iterator[str]:
    """Explain a Trainer's method that is overridden without a parameter which the library has since added."""
    found = _OLD_SIGNATURE.search(failure.message)
    frame = failure.frames[-1] if failure.frames else None
    if not (
        found and isinstance(failure.error, TypeError) and frame and frame.library in ("transformers", "trl")
    ):
        return
    name, keyword = found.groups()
    trainer = frame.receiver
    methods = [
        vars(kind)[name] for kind in type(trainer).__mro__ if type(vars(kind).get(name)) is FunctionType
    ]
    if len(methods) < 2 or not failure.message.startswith(f"{methods[0].__qualname__}()"):
        return
    own, inherited = (list(inspect.signature(method).parameters) for method in (methods[0], methods[-1]))
    added = [keyword] if keyword else inherited[len(own) :]
    if not added or is_library_file(methods[0].__code__.co_filename):
        return
    parameters = ", ".join(f"{each}=None" for each in added)
    yield (
        f"Your {type_name(trainer)}.{name} lacks a parameter that this version of the Trainer passes. "
        f"Add `{parameters}` to its parameters, and pass it on if you call `super().{name}`."
    )
    accumulates = attribute(attribute(trainer, "args"), "gradient_accumulation_steps") != 1
    if name == "compute_loss" and accumulates and attribute(trainer, "model_accepts_loss_kwargs") is True:
        yield (
            "If your loss does not divide by it, also set `trainer.model_accepts_loss_kwargs = False`, "
            "or the accumulated gradients are summed and not averaged."
        )


def _no_padding_token(failure: Failure) -> Iterator[str]:
    config = attribute(failure.calls[-1].module, "config") if failure.calls else None
    part = ".text_config" if config and attribute(config, "text_config") not in (None, UNKNOWN) else ""
    yield (
        "The model finds each row's last token by the padding token in its own config, which has none. "
        f"Once the tokenizer has one, set `model.config{part}.pad_token_id = tokenizer.pad_token_id`."
    )


def _other_loss(failure: Failure) -> Iterator[str]:
    """Explain labels that do not suit the loss which a classifier has picked from `config.problem_type`."""
    function, _ = failure.functional("binary_cross_entropy_with_logits", "cross_entropy")
    calls = [call for call in failure.calls if is_tensor(call.arguments.get("labels"))]
    if not (function and calls and failure.frame and failure.frame.library == "transformers"):
        return
    given: Any = calls[-1].arguments["labels"]
    info = describe_tensor(given)
    config = attribute(calls[-1].module, "config")
    classes = length_of(attribute(config, "id2label"))
    is_one_each = len(squeezed(shape_of(given)[1:])) == 0
    is_one_per_class = shape_of(given)[1:] == [classes]
    match attribute(config, "problem_type"):
        case "multi_label_classification" if is_one_each and "Target size" in failure.message:
            yield (
                f"The labels are {info}, one for each sample, but the model uses its multi-label loss. "
                "It picks that by itself, and keeps it, if its first labels are not int64 or int32."
            )
            convert = "" if info.dtype == "int64" else "make the labels int64 and "
            yield f"For classes, {convert}set {_ONE_LABEL}. For regression, load the model with num_labels=1."
        case "multi_label_classification" if is_one_per_class and "float" not in info.dtype:
            yield f"The multi-label loss takes floats, but the labels are {info}. Store them as 0.0 and 1.0."
        case "single_label_classification" if is_one_per_class and "batch_size" in failure.message:
            yield (
                f"The labels are {info}, one for each class, but the model uses its single-label loss. "
                "If a sample has one class, give its number. If it can have several, make the labels floats "
                'and set `model.config.problem_type = "multi_label_classification"`.'
            )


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

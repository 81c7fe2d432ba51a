"""A loss got another number of predictions than of targets, because the model reshaped the batch."""

import ast
import math
from collections.abc import Iterator

from torch import nn

from torchdebug._introspect.module_paths import class_name, forward_code, modules_in
from torchdebug._introspect.source import called_name, definition_of, quoted
from torchdebug._torch_private.graph import shape_before_view, walk
from torchdebug.errors.failure import Failure, shape_of
from torchdebug.errors.nodes import age_of, last_layer_before, node_of


def diagnose(failure: Failure) -> Iterator[str]:
    _, tensors = failure.functional()
    if not {"input", "target"} <= tensors.keys() or "size" not in failure.message:
        return
    shape = shape_of(tensors["input"])
    target = shape_of(tensors["target"])
    if not shape or not target or shape[0] in (target[0], math.prod(target)):
        return
    if target[1:] not in ([], shape[1:]):  # With a label for each step, the view is meant.
        return
    rows = shape[0]
    samples = target[0]
    node = node_of(tensors["input"])
    nearby = last_layer_before(tensors["input"], failure.variables)
    models = [nearby.model] if nearby else failure.variables.names.models.values()
    views = list(dict.fromkeys(view for model in models for view in _views_with_free_batch(model)))
    if len(views) != 1:
        return
    shapes = map(shape_before_view, sorted(walk([node]), key=age_of, reverse=True)) if node else ()
    if before := next((each for each in shapes if each and each[0] == samples), None):
        size = math.prod(before[1:])
        yield (
            f"{views[0]} turned {samples} samples into {rows} rows. It was given {before}, which has "
            f"{size} values per sample: use `.flatten(1)`, and give the next layer in_features={size}."
            + " If that is a sequence, you may want only its last step, `[:, -1]`."
            * (len(before) == 3)
        )
    elif node is None or rows % samples == 0:  # A view of the model's input is not in the graph.
        yield (
            f"There are {rows} rows of predictions for {samples} targets. Check {views[0]}: "
            "a -1 in first place changes the batch size if the other size is not that of one sample."
        )


def _views_with_free_batch(model: nn.Module) -> Iterator[str]:
    """Yield each `view(-1, n)` in the model's own `forward` methods, with its place."""
    for module in {type(part): part for _, part in modules_in(model)}.values():
        code = None if type(module).__module__.startswith("torch.") else forward_code(module)
        definition = definition_of(code) if code else None
        if definition:
            for node in ast.walk(definition):
                if isinstance(node, ast.Call) and called_name(node) in ("view", "reshape"):
                    sizes = [size for each in node.args for size in getattr(each, "elts", [each])]
                    if len(sizes) > 1 and ast.unparse(sizes[-2]) == "-1":
                        yield f"{quoted(node)} in {class_name(module)}.forward (line {node.lineno})"

"""`torchdebug.Namespace`: listing, selecting and checking variables by their types."""

import dataclasses
import difflib
import typing
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar, overload

import torch

from torchdebug._introspect.values import brief
from torchdebug._util.text import counted, listed
from torchdebug.reports.parts import Part, Report
from torchdebug.shell import annotations
from torchdebug.shell.sources import read
from torchdebug.shell.table import Lister

T = TypeVar("T")


class Namespace(Report):
    """A live view, by type, of a mapping, a dataclass instance, a named tuple or a frame.

    It prints and displays as a table of the variables grouped by kind. Listing runs no property and no
    `__repr__`, and consumes no iterator.
    """

    def __init__(self, source: object) -> None:
        self._source: object = source._source if isinstance(source, Namespace) else source
        read(self._source)  # Refuses a source of the wrong kind now rather than later.

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.of_type(torch.Tensor)

    @property
    def modules(self) -> dict[str, torch.nn.Module]:
        return self.of_type(torch.nn.Module)

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return self.of_type(torch.optim.Optimizer)

    @overload
    def of_type(self, kind: type[T]) -> dict[str, T]: ...
    @overload
    def of_type(self, kind: object) -> dict[str, Any]: ...
    def of_type(self, kind: object) -> dict[str, Any]:
        """The variables that fit `kind`, a class or any annotation such as `list[Tensor]`, by name."""
        return {name: value for name, value in read(self._source).items() if annotations.fits(value, kind)}

    @overload
    def require(self, name: str, kind: type[T]) -> T: ...
    @overload
    def require(self, name: str, kind: object) -> Any: ...
    def require(self, name: str, kind: object) -> Any:
        """Return the variable `name`. Raises KeyError if there is none, TypeError if it is not a `kind`."""
        variables = read(self._source)
        if name not in variables:
            raise KeyError(_missing(name, kind, variables))
        if problem := annotations.mismatch(name, variables[name], kind):
            raise TypeError(problem)
        return variables[name]

    def check(self, schema: type | Mapping[str, object]) -> None:
        """Raise one TypeError that lists every variable that is missing or does not fit `schema`.

        `schema` is a TypedDict, a dataclass or a mapping of names to types. Keys that are not required and
        fields with a default may be missing. A size named in jaxtyping annotations must agree across them.
        """
        kinds, optional = _read_schema(schema)
        variables = read(self._source)
        problems = []
        with annotations.shared_sizes():
            for name, kind in kinds.items():
                if name in variables:
                    problems.append(annotations.mismatch(name, variables[name], kind))
                elif name not in optional:
                    problems.append(_missing(name, kind, variables))
        if lines := [f"\n  {problem}" for problem in problems if problem]:
            raise TypeError(f"the schema is not met by {counted(len(lines), 'variable')}:{''.join(lines)}")

    def parts(self) -> Sequence[Part]:
        frame = self._source if isinstance(self._source, FrameType) else None
        return Lister().table(read(self._source), frame).parts()

    def __repr__(self) -> str:
        return str(self)


def _missing(name: str, kind: object, variables: Mapping[Any, object]) -> str:
    names = [known for known in variables if type(known) is str and not known.startswith("__")]
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f"did you mean {close[0]}?" if close else f"found {listed(names, most=12) or 'no variables'}"
    return f"{name} should be {annotations.name_of(kind)}, but is missing; {hint}"


def _read_schema(schema: Any) -> tuple[dict[str, Any], set[str]]:
    """The type of each name, and the names that may be missing."""
    if isinstance(schema, Mapping):
        kinds = dict(schema)
        optional = set()
    elif annotations.is_typed_dict(schema):
        kinds = annotations.hints_of(schema)
        # With string annotations, a TypedDict itself does not see these marks.
        marks = {name: typing.get_origin(kind) for name, kind in kinds.items()}
        optional = {name for name in schema.__optional_keys__ if marks[name] is not typing.Required}
        optional |= {name for name, mark in marks.items() if mark is typing.NotRequired}
    elif isinstance(schema, type) and dataclasses.is_dataclass(schema):
        hints = annotations.hints_of(schema)
        fields = dataclasses.fields(schema)
        kinds = {field.name: hints[field.name] for field in fields}
        optional = {field.name for field in fields if _has_default(field)}
    else:
        raise TypeError(
            f"a schema is a TypedDict, a dataclass or a mapping of names to types, not {brief(schema)}"
        )
    for name, kind in kinds.items():
        if isinstance(kind, str):
            raise TypeError(
                f"the schema gives {name} the type {kind!r}, which cannot be found; "
                "give the type itself, or import it at the top of the schema's module"
            )
    return kinds, optional


def _has_default(field: "dataclasses.Field[Any]") -> bool:
    return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING

"""Small helpers for wording, and for showing users' text as text."""

import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FLAG = re.compile(r"(?<![\w-])--([a-z]+(?:-[a-z]+)?)\b(?: (all|fit|off|step|epoch|[\d.]+[KMGT]iB)\b)?")
_RETRIES = re.compile(r"--retries (\d+)")
_SWITCHES = ("split", "compare", "trace", "check_finite")


def printable(text: str) -> str:
    """Escape what a terminal would obey or could not encode. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    """`1 step`, `1,200 steps`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(names: Sequence[str], most: int = 4) -> str:
    """`a, b and c`, or `a, b, c, d and 7 more`."""
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    if len(names) <= 1:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def plain_message(error: BaseException) -> str:
    """The text among an error's arguments. Unlike `str(error)`, it runs none of a user's code."""
    return " ".join(argument for argument in error.args if issubclass(type(argument), str))


def as_keywords(text: str) -> str:
    """Spell the magic's flags as `TrainingRun` takes them: `--checkpoint fit` is `checkpoint="fit"`."""

    def keyword(match: re.Match[str]) -> str:
        name = match[1].replace("-", "_")
        if match[2]:
            return f'{name}="{match[2]}"'
        return f"{name}=True" if name in _SWITCHES else f"`{name}`"

    return _FLAG.sub(keyword, _RETRIES.sub(r"retries=\1", text))

"""Splitting a magic's line into words, and filling in its variables.

IPython fills them in before the line is split. A value with a space, a quote or a `#` then falls apart, and
one unknown name, even in a comment, silently leaves all of them as they were typed.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from torchdebug._util.exceptions import OptionError

# Word processors and chat programs change quotes and dashes in pasted text.
_PUNCTUATION = str.maketrans("\u201c\u201d\u2018\u2019\u00a0", "\"\"'' ")
_LONG_DASH = re.compile(r"(?<!\S)[\u2013\u2014]-?(?=[a-z])")

_BRACES = re.compile(r"\{[^{}]+\}")
_VARIABLE = re.compile(rf"{_BRACES.pattern}|\$[^\W\d]\w*(?:\.\w+)*")
# A backslash escapes nothing: it is part of a Windows path.
_PIECE = re.compile(rf"""(["'])((?:{_BRACES.pattern}|(?!\1).)*+)\1|{_VARIABLE.pattern}|\S""")
_WORD = re.compile(rf"(?:{_PIECE.pattern})+")


def words_of(line: str, variables: dict[str, Any] | None = None) -> Iterator[str]:
    """Without `variables`, nothing is filled in. Raises `OptionError`."""
    for word in _WORD.finditer(_LONG_DASH.sub("--", line.translate(_PUNCTUATION))):
        if word[0].startswith("#"):
            return
        text = _PIECE.sub(partial(_text_of, variables), word[0])
        holds_options = _VARIABLE.fullmatch(word[0]) and text.strip()[:1] in ("", "-")
        yield from words_of(text) if holds_options else [text]


def _text_of(variables: dict[str, Any] | None, piece: re.Match[str]) -> str:
    if piece[0] in ("'", '"'):
        raise OptionError("a quote is not closed; close it or remove it")
    quote, quoted = piece.groups()
    text = quoted if quote else piece[0]
    if variables is None:
        return text
    return (_BRACES if quote == "'" else _VARIABLE).sub(partial(_value_of, variables), text)


def _value_of(variables: dict[str, Any], variable: re.Match[str]) -> str:
    try:
        return str(eval(variable[0].strip("${}"), dict(variables)))
    except Exception as error:
        raise OptionError(f"{variable[0]} could not be filled in ({type(error).__name__}: {error})") from None

"""What the magics share: registering one until the extension is unloaded, and parsing its line."""

import argparse
import difflib
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal, NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from torchdebug._util.exceptions import OptionError

# Word processors and chat programs change quotes and dashes in pasted text.
_PUNCTUATION = str.maketrans("\u201c\u201d\u2018\u2019\u00a0", "\"\"'' ")
_LONG_DASH = re.compile(r"(?<!\S)[\u2013\u2014]-?(?=[a-z])")
_BRACES = re.compile(r"\{[^{}]+\}")
_VARIABLE = re.compile(rf"{_BRACES.pattern}|\$[^\W\d]\w*(?:\.\w+)*")
# A quoted text, a variable or one character. A backslash escapes nothing: it is part of a Windows path.
_PIECE = re.compile(rf"""(["'])((?:{_BRACES.pattern}|(?!\1).)*+)\1|{_VARIABLE.pattern}|\S""")
_WORD = re.compile(rf"(?:{_PIECE.pattern})+")
_THOUSANDS = re.compile(r",(?=\d{3}\b)")


def register(
    shell: InteractiveShell, kind: Literal["line", "cell"], name: str, function: Any, undo: ExitStack
) -> None:
    """Make `function` a magic. Closing `undo` puts back whatever had its name."""
    assert shell.magics_manager is not None
    table = shell.magics_manager.magics[kind]
    previous = table.get(name)
    table[name] = function

    @undo.callback
    def unregister() -> None:
        if table.get(name) is function:
            del table[name]
            if previous is not None:
                table[name] = previous

    def misplaced(line: str) -> NoReturn:
        raise UsageError(f"%%{name} must be the first line of its cell; move what is above it, comments too")

    if kind == "cell":  # Below the first line, IPython looks for a line magic with this name.
        register(shell, "line", f"%{name}", misplaced, undo)


class LineParser(argparse.ArgumentParser):
    """Parses a magic's line. Every mistake becomes a one-line `UsageError` that names the way out."""

    def __init__(self, magic: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog=magic,
            description=description,
            epilog=epilog,
            add_help=False,
            allow_abbrev=False,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=100),
        )
        self.add_argument("-h", "--help", action="store_true", help="show this help")

    @property
    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}")

    def parse_line(self, line: str, variables: dict[str, Any] | None = None) -> argparse.Namespace:
        """Parse `line`. With `variables`, `{name}` and `$name` are filled in from them."""
        try:
            words = list(_words_of(line, variables))
        except OptionError as error:
            self.error(str(error))
        options, unknown = self.parse_known_args(self.regroup(words))
        if unknown:
            self.error(self._about_unknown(unknown[0], is_first=unknown[0] == words[0]))
        return options

    def regroup(self, words: list[str]) -> list[str]:
        """A subclass may join words here, before argparse sees them."""
        return words

    def _about_unknown(self, typed: str, *, is_first: bool) -> str:
        word = typed.partition("=")[0]
        is_option = typed.startswith("-")
        start = f"{'unknown option' if is_option else 'unexpected'} {word!r}"
        flag = "--" + word.lstrip("-").lower()
        cutoff = 0.7 if is_option else 0.85
        if close := difflib.get_close_matches(flag, self.flags, n=1, cutoff=cutoff):
            return f"{start}; did you mean {close[0]}?"
        advice = "" if is_option or is_first else "a value with spaces needs quotes, and "
        return f"{start}; {advice}{self.prog}? lists the options."


def _words_of(line: str, variables: dict[str, Any] | None = None) -> Iterator[str]:
    """Split `line` into words as a shell would, and then fill in `variables`. Raises `OptionError`.

    IPython fills them in first. A value with a space, a quote or a `#` then falls apart, and one unknown
    name, even in a comment, silently leaves all of them as they were typed.
    """
    line = _LONG_DASH.sub("--", line.translate(_PUNCTUATION))
    for word in _WORD.finditer(line):
        if word[0].startswith("#"):
            return
        text = _PIECE.sub(partial(_text_of, variables), word[0])
        if _VARIABLE.fullmatch(word[0]) and text.strip()[:1] in ("", "-"):
            yield from _words_of(text)  # The variable holds options, such as "--limit 2GB", or nothing.
        else:
            yield text


def _text_of(variables: dict[str, Any] | None, piece: re.Match[str]) -> str:
    if piece[0] in ("'", '"'):
        raise OptionError("a quote is not closed; close it or remove it")
    quote, quoted = piece.groups()
    text = quoted if quote else piece[0]
    if variables is None:
        return text
    pattern = _BRACES if quote == "'" else _VARIABLE  # As in a shell, single quotes protect `$name`.
    return pattern.sub(partial(_value_of, variables), text)


def _value_of(variables: dict[str, Any], variable: re.Match[str]) -> str:
    try:
        return str(eval(variable[0].strip("${}"), dict(variables)))
    except Exception as error:
        raise OptionError(f"{variable[0]} could not be filled in ({type(error).__name__}: {error})") from None


def whole_number(text: str) -> int:
    with suppress(ValueError):
        number = float(_THOUSANDS.sub("", text))
        if number.is_integer():
            return int(number)
    hint = f"; for a variable's value write {{{text}}}" if text.isidentifier() and text != "None" else ""
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number{hint}")

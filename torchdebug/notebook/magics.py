"""What the magics share: registering for a while, and reading a line as people type it."""

import argparse
import difflib
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

_PUNCTUATION = str.maketrans("\u201c\u201d\u2018\u2019\u00a0", "\"\"'' ")
_LONG_DASH = re.compile(r"(?<!\S)[\u2013\u2014]-?(?=[a-z])")
# Quoted text is matched first so that a "#" inside it is kept.
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")


@contextmanager
def registered(
    shell: InteractiveShell, kind: Literal["line", "cell"], name: str, function: Callable[..., Any]
) -> Iterator[None]:
    """Make `function` a magic, and afterwards put back whatever had its name."""
    assert shell.magics_manager is not None
    table = shell.magics_manager.magics[kind]
    previous = table.get(name)
    table[name] = function
    try:
        yield
    finally:
        if table.get(name) is function:
            del table[name]
            if previous is not None:
                table[name] = previous


class LineParser(argparse.ArgumentParser):
    """Parses a magic's line. Every mistake becomes a one-line `UsageError` that names the way out."""

    def __init__(self, magic: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog=magic.replace("%", "%%"),  # argparse formats the name with %.
            description=description,
            epilog=epilog,
            add_help=False,
            allow_abbrev=False,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=100),
        )
        self.magic = magic
        self.flags: list[str] = []
        self.add_argument("-h", "--help", action="store_true", help="show this help")

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        self.flags += [name for name in names if name.startswith("-")]
        return super().add_argument(*names, **settings)

    def format_help(self) -> str:
        return super().format_help().replace(self.prog, self.magic, 1)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.magic}: {message}")

    def parse_line(self, line: str) -> argparse.Namespace:
        options, unknown = self.parse_known_args(self._split(line))
        if unknown:
            word = unknown[0].partition("=")[0]
            close = difflib.get_close_matches("--" + word.lstrip("-").lower(), self.flags, n=1, cutoff=0.7)
            hint = f"did you mean {close[0]}?" if close else f"{self.magic}? lists the options."
            self.error(f"{'unknown option' if word.startswith('-') else 'unexpected'} {word!r}; {hint}")
        return options

    def _split(self, line: str) -> list[str]:
        # Word processors and chat programs change quotes and dashes in pasted text.
        line = _COMMENT.sub(r"\1", _LONG_DASH.sub("--", line.translate(_PUNCTUATION)))
        words = shlex.shlex(line, posix=True)
        words.whitespace_split = True
        words.commenters = words.escape = ""  # A backslash is part of a Windows path.
        try:
            return list(words)
        except ValueError:
            self.error("a quote is not closed; close it or remove it")

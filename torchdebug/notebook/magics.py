"""What the magics share: registering for a while, and reading a line as people type it."""

import argparse
import difflib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from torchdebug._util.exceptions import OptionError
from torchdebug.notebook.words import words_of


@contextmanager
def registered(
    shell: InteractiveShell, kind: Literal["line", "cell"], name: str, function: Callable[..., Any]
) -> Iterator[None]:
    """Make `function` a magic, and afterwards put back whatever had its name."""

    def misplaced(line: str) -> NoReturn:
        raise UsageError(f"%%{name} must be the first line of its cell; move what is above it, comments too")

    with ExitStack() as stack:
        stack.enter_context(_in_table(shell, kind, name, function))
        if kind == "cell":  # Below the first line, IPython looks for a line magic with this name.
            stack.enter_context(_in_table(shell, "line", f"%{name}", misplaced))
        yield


@contextmanager
def _in_table(
    shell: InteractiveShell, kind: Literal["line", "cell"], name: str, function: Callable[..., Any]
) -> Iterator[None]:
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
        """Give `variables` if the magic has turned IPython's own expansion off."""
        try:
            words = list(words_of(line, variables))
        except OptionError as error:
            self.error(str(error))
        options, unknown = self.parse_known_args(self.regroup(words))
        if unknown:
            self.error(self._about_unknown(unknown[0], is_first=unknown[0] == words[0]))
        return options

    def regroup(self, words: list[str]) -> list[str]:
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

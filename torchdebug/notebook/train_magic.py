"""`%%train_step` and `%replay`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand

from torchdebug._exceptions import OptionError
from torchdebug.notebook.magics import LineParser, registered
from torchdebug.notebook.settings import TorchDebug
from torchdebug.notebook.train_options import PARSER

_REPLAY = LineParser(
    "%replay", "Roll back the step that just failed under %%train_step, and run it again with --trace."
)
_MAGIC_BELOW = re.compile(r"\s*%%(time|capture|prun)\b(.*)\n")


@contextmanager
def installed(shell: InteractiveShell, settings: TorchDebug) -> Iterator[None]:
    @no_var_expand
    def train_step(line: str, cell: str) -> object:
        if below := _MAGIC_BELOW.match(cell):  # It would hide the cell's loop from us, so it goes outside.
            return shell.run_cell_magic(
                below[1], below[2].strip(), f"%%train_step {line}\n{cell[below.end() :]}"
            )
        options = vars(PARSER.parse_line(line, shell.user_ns))
        if options.pop("help"):
            return print(PARSER.format_help())
        from torchdebug.notebook.training import train

        try:
            return train(shell, line, cell, options)
        except OptionError as error:
            raise UsageError(f"%%train_step: {error}") from None

    def train_step_without_cell(line: str) -> NoReturn:
        raise UsageError("write %%train_step, with two percent signs, as the first line of the training cell")

    def replay(line: str) -> object:
        if _REPLAY.parse_line(line).help:
            return print(_REPLAY.format_help())
        from torchdebug.notebook.replay import replay_failure

        return replay_failure(shell)

    train_step.__doc__ = train_step_without_cell.__doc__ = PARSER.format_help()
    replay.__doc__ = _REPLAY.format_help()
    with (
        registered(shell, "cell", "train_step", train_step),
        registered(shell, "line", "train_step", train_step_without_cell),
        registered(shell, "line", "replay", replay),
    ):
        yield

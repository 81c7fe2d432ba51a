"""`%%train_step` and `%replay`."""

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand

from torchdebug._util.exceptions import OptionError
from torchdebug.notebook.magics import LineParser, registered
from torchdebug.notebook.settings import TorchDebug
from torchdebug.notebook.train_options import PARSER

_REPLAY = LineParser(
    "%replay", "Roll back the step that just failed under %%train_step, and run it again with --trace."
)
_CALL = "get_ipython().run_cell_magic('train_step', "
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

    async def train_step_async(line: str, cell: str) -> object:
        options = vars(PARSER.parse_line(line, shell.user_ns))
        if options.pop("help"):
            return print(PARSER.format_help())
        from torchdebug.notebook.training import train_async

        try:
            if options["compare"]:
                raise OptionError("--compare runs a step again, which it cannot do in a cell that awaits")
            return await train_async(shell, line, cell, options)
        except OptionError as error:
            raise UsageError(f"%%train_step: {error}") from None

    def await_if_needed(lines: list[str]) -> list[str]:
        """A magic cannot await, so a cell that does is turned into an `await` of `train_step_async`."""
        if len(lines) != 1 or not lines[0].startswith(_CALL) or not re.search("await|async", lines[0]):
            return lines
        try:
            line, cell = ast.literal_eval(f"({lines[0].removeprefix(_CALL)}")
        except (SyntaxError, ValueError):  # The user wrote this call, with more than literals.
            return lines
        if not shell.should_run_async(cell, transformed_cell=shell.transform_cell(cell)):
            return lines
        return [f"await get_ipython().find_cell_magic('train_step').run_async({line!r}, {cell!r})\n"]

    def train_step_without_cell(line: str) -> NoReturn:
        raise UsageError("write %%train_step, with two percent signs, as the first line of the training cell")

    def replay(line: str) -> object:
        if _REPLAY.parse_line(line).help:
            return print(_REPLAY.format_help())
        from torchdebug.notebook.replay import replay_failure

        return replay_failure(shell)

    train_step.__doc__ = train_step_without_cell.__doc__ = PARSER.format_help()
    vars(train_step)["run_async"] = train_step_async
    replay.__doc__ = _REPLAY.format_help()
    with (
        registered(shell, "cell", "train_step", train_step),
        registered(shell, "line", "train_step", train_step_without_cell),
        registered(shell, "line", "replay", replay),
    ):
        shell.input_transformers_post.append(await_if_needed)
        try:
            yield
        finally:
            shell.input_transformers_post.remove(await_if_needed)

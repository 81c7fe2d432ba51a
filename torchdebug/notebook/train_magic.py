"""The magics `%%train_step` and `%replay`, and their options."""

import argparse
import ast
import keyword
import re
from contextlib import ExitStack
from typing import NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand

from torchdebug._util.exceptions import OptionError
from torchdebug.notebook.magics import LineParser, register, whole_number
from torchdebug.notebook.settings import TorchDebug

_DESCRIPTION = """\
    %%train_step --checkpoint fit -o report
    for x, y in loader:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()

Run a training cell in less memory, go on if memory runs out, and show where it went. The loop may
also be in a function or a trainer. The cell gives the same weights, bit for bit, as it does without
this line, and no option is needed. The stop button pauses the run, and %resume goes on."""

_EPILOG = "Write {name} or $name for the value of a variable."

_LIMIT_WITHOUT_UNIT = re.compile(r"(^| )--(?:host-)?limit[ =][\d.]+$")

_REPLAY = LineParser(
    "%replay", "Roll back the step that just failed under %%train_step, and run it again with --trace."
)
_CALL = "get_ipython().run_cell_magic('train_step', "
_MAGIC_BELOW = re.compile(r"\s*%%(time|capture|prun)\b(.*)\n")


class _Parser(LineParser):
    def format_help(self) -> str:
        """The example takes the place of argparse's list of flags."""
        return f"Example:\n\n{super().format_help()}"

    def regroup(self, words: list[str]) -> list[str]:
        """Join words so that `--limit 2 GB` and `--break head > 100` need no quotes."""
        grouped: list[str] = []
        for word in words:
            lacks_unit = _LIMIT_WITHOUT_UNIT.search(" ".join(grouped[-2:]))
            is_in_bound = grouped[-2:-1] == ["--break"] and (word[:1] == ">" or grouped[-1].endswith(">"))
            if (lacks_unit or is_in_bound) and not word.startswith("-"):
                grouped[-1] += f" {word}"
            else:
                grouped.append(word)
        return grouped


def _reset_interval(text: str) -> str | int:
    return int(text) if text.isdecimal() else text.lower()


def _variable(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a variable name; try -o report")
    return text


PARSER = _Parser("%%train_step", _DESCRIPTION, _EPILOG)
PARSER.usage = argparse.SUPPRESS

_add = PARSER.add_argument_group("using less memory").add_argument
_add(
    "--checkpoint",
    type=str.lower,
    default="all",
    metavar="all|fit|off",
    help="all (default): least memory. fit: recompute only what is needed to fit the device or --limit. "
    "off: never",
)
_add(
    "--modules",
    action="append",
    default=[],
    metavar="GLOB",
    help="checkpoint these modules only; repeatable",
)
_add(
    "--limit",
    metavar="SIZE",
    help="cap tensor memory, on a CPU too: 2GB, 2GiB, 512m or 80%%. Past it, allocation raises "
    "torch.OutOfMemoryError",
)
_add(
    "--reset",
    type=_reset_interval,
    default="epoch",
    metavar="never|epoch|N",
    help="reset caches. epoch (default): at the start, between epochs and at the end. N: that, and every "
    "N steps. never: only before a retry",
)
_add(
    "--compare",
    action="store_true",
    help="run the first step in each checkpoint mode, restoring the state, and show peak and time",
)

_add = PARSER.add_argument_group("when memory runs out").add_argument
_add(
    "--retries",
    type=whole_number,
    metavar="N",
    help="where freeing memory is not enough, roll the step back and run it again, up to N times. Its prints "
    "and writes repeat. 0: do not free memory either",
)
_add(
    "--host-limit",
    metavar="SIZE",
    help="the most that may be moved to the host when memory runs out (default: half of the free host "
    "memory; 0: never move)",
)
_add(
    "--split",
    action="store_true",
    help="allow splitting the batch as a last resort, which changes the numbers; implies --retries 3",
)
_add(
    "--snapshot",
    type=str.lower,
    metavar="step|epoch",
    help="keep a host copy of the weights to roll back to; implies --retries 3",
)
_add("--snapshot-dir", metavar="DIR", help="also keep the last epochs' snapshots on disk")

_add = PARSER.add_argument_group("finding bugs").add_argument
_add(
    "--no-checks",
    action="store_false",
    dest="checks",
    help="do not look for training bugs that raise no error",
)
_add(
    "--check-finite",
    action="store_true",
    help="stop before an update with a NaN or infinite loss or gradient",
)
_add(
    "--trace",
    action="store_true",
    help="slower: remember each operation's module and line, for errors in backward and NaNs",
)
_add(
    "--break",
    action="append",
    default=[],
    dest="breaks",
    metavar="WHEN",
    help="pause before an update: that of a step, as in --break 20, or of one in which a module's output "
    "is NaN or passes a bound, as in --break 'encoder.*.mlp > 1e4'; repeatable",
)
_add("--shell", action="store_true", help="open debug_shell before the first step")

_add = PARSER.add_argument_group("length and output").add_argument
_add("-n", "--repeat", type=whole_number, default=1, metavar="N", help="run the cell's body N times")
_add("--max-steps", type=whole_number, metavar="N", help="stop cleanly after N steps")
_add("--log", action="store_true", help="print a memory line per step")
_add("-o", type=_variable, dest="output", metavar="NAME", help="bind the run's report to NAME")


def install(shell: InteractiveShell, settings: TorchDebug, undo: ExitStack) -> None:
    @no_var_expand
    def train_step(line: str, cell: str) -> object:
        if below := _MAGIC_BELOW.match(cell):  # It would hide the cell's loop from us, so it goes outside.
            magic, arguments = below.groups()
            inner = f"%%train_step {line}\n{cell[below.end() :]}"
            return shell.run_cell_magic(magic, arguments.strip(), inner)
        options = vars(PARSER.parse_line(line, shell.user_ns))
        if options.pop("help"):
            return print(PARSER.format_help())
        from torchdebug.notebook.training import train

        try:
            return train(shell, line, cell, options, pauses_on_interrupt=settings.pause_on_interrupt)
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
    register(shell, "cell", "train_step", train_step, undo)
    register(shell, "line", "train_step", train_step_without_cell, undo)
    register(shell, "line", "replay", replay, undo)
    shell.input_transformers_post.append(await_if_needed)
    undo.callback(shell.input_transformers_post.remove, await_if_needed)

"""The `%memory` magic."""

import argparse
import sys
from contextlib import ExitStack
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import needs_local_scope, no_var_expand
from IPython.display import Image, display

from torchdebug._util.exceptions import OptionError, UnavailableError
from torchdebug._util.text import printable
from torchdebug.notebook.magics import LineParser, register
from torchdebug.notebook.pause_magic import paused_frames, stop_paused_run
from torchdebug.notebook.release import release_now
from torchdebug.reports.memory import DeviceMemory, MemoryReport


def _parser() -> LineParser:
    parser = LineParser(
        "%memory",
        "Show what is allocated on each device, and which variables hold it.",
        "Options can be combined, and are carried out in the order above.",
    )
    add = parser.add_argument
    add(
        "--release",
        action="store_true",
        help="end a paused run; let go of the last error's frames, and of tensors that only the "
        "output cache holds",
    )
    add("--reset", action="store_true", help="collect garbage and empty the caches; show before and after")
    add(
        "--allocator",
        nargs="+",
        action="extend",
        metavar="SETTINGS",
        help="change settings of the GPU allocator, such as expandable_segments:True, and keep the others",
    )
    add("--record", action="store_true", help="start recording CUDA allocation history")
    add("--dump", metavar="FILE", help="write the snapshot that PyTorch's memory viewer opens")
    return parser


def install(shell: InteractiveShell, undo: ExitStack) -> None:
    parser = _parser()

    @no_var_expand
    @needs_local_scope
    def memory(line: str, local_ns: dict[str, Any]) -> None:
        options = parser.parse_line(line, {**shell.user_ns, **local_ns})
        if options.help:
            print(parser.format_help())
            return
        try:
            _run(shell, options, undo)
        except (OptionError, UnavailableError) as error:
            parser.error(printable(str(error)))

    memory.__doc__ = parser.format_help()
    register(shell, "line", "memory", memory, undo)


def _run(shell: InteractiveShell, options: argparse.Namespace, at_unload: ExitStack) -> None:
    if options.release:
        stop_paused_run(shell)
        print(release_now(shell))
    if options.reset:
        _reset(shell)
    if options.allocator:
        from torchdebug.memory.allocator import configure_allocator

        print(configure_allocator(" ".join(options.allocator)))
    if options.record:
        from torchdebug.memory.history import start_recording, stop_recording

        print(start_recording())
        at_unload.callback(stop_recording)
    if options.dump is not None:
        from torchdebug.memory.history import dump

        print(printable(dump(options.dump)))
    if all(value in (None, False) for value in vars(options).values()):
        display(_report(shell))


def _reset(shell: InteractiveShell) -> None:
    from torchdebug.memory.reset import reset_caches

    report = reset_caches()
    assert shell.display_formatter is not None
    if "image/png" in shell.display_formatter.active_types:
        from torchdebug.reports.reset_figure import draw_reset

        display(Image(draw_reset(report)))
    display(report)
    if getattr(sys, "last_value", None) is not None:
        print("A reset leaves the last error's frames alone: %memory --release frees their tensors.")


def _report(shell: InteractiveShell) -> MemoryReport:
    if "torch" in sys.modules:
        from torchdebug.memory.report import report_on
        from torchdebug.memory.scopes import locals_of, scopes_of

        return report_on([*scopes_of(shell.user_ns), *locals_of(paused_frames(shell))])

    # There are no tensors yet, and importing torch would take seconds and fix the allocator's backend.
    from torchdebug.memory import host

    cpu = DeviceMemory("cpu", host.capacity(), host.used_by_others(), host.resident_size(), 0, None, ())
    return MemoryReport((cpu,))

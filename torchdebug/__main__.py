"""`python -m torchdebug [--post-mortem] SCRIPT [ARGS]`: run it as Python would, explaining its errors."""

import argparse
import builtins
import io
import os
import pkgutil
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec
from types import CodeType, ModuleType
from typing import Any

import torchdebug


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torchdebug",
        usage="%(prog)s [--post-mortem] SCRIPT [ARGS]",
        description="Run a script, and explain any uncaught error that involves torch.",
        allow_abbrev=False,
    )
    parser.add_argument("--post-mortem", action="store_true", help="then open a prompt in the failed frame")
    parser.add_argument("script", metavar="SCRIPT", help="what follows it is passed to the script")
    # Split by hand, as argparse would drop a "--" from the script's arguments.
    start = 1
    while start < len(sys.argv) and sys.argv[start].startswith("-"):
        start += 1
    options = parser.parse_args(sys.argv[1 : start + 1])
    path = os.path.abspath(options.script)
    sys.argv[:] = sys.argv[start:]
    torchdebug.install()
    code = None
    try:
        module, code = _load(path, parser)
        sys.modules["__main__"] = module
        exec(code, vars(module))
    except SystemExit:
        raise
    except BaseException as error:
        _report(error, code)
        if options.post_mortem and code is not None and isinstance(error, Exception):
            torchdebug.post_mortem(error)
        # Python itself picks the exit status, and after an interrupt dies by the signal.
        sys.excepthook = lambda *_: None
        raise


def _load(path: str, parser: argparse.ArgumentParser) -> tuple[ModuleType, CodeType]:
    """Return a new `__main__` module and the script's code, and set `sys.path` as Python would.

    `runpy` discards its module when the script ends, which breaks pickling in threads and exit handlers.
    """
    if not sys.flags.safe_path:
        del sys.path[0]  # The working directory, which `python -m` added.
    finder = pkgutil.get_importer(path)
    module: Any
    if finder is not None:  # A directory or a zip file.
        sys.path.insert(0, path)
        spec: Any = finder.find_spec("__main__")
        if spec is None:
            parser.exit(1, f"{parser.prog}: can't find '__main__' module in {path!r}\n")
        module = module_from_spec(spec)
        code = spec.loader.get_code("__main__")
    else:
        if not sys.flags.safe_path:
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        try:
            with io.open_code(path) as file:
                source = file.read()
        except OSError as error:
            parser.exit(
                2, f"{parser.prog}: can't open file {path!r}: [Errno {error.errno}] {error.strerror}\n"
            )
        module = ModuleType("__main__")
        code = compile(source, path, "exec", dont_inherit=True)
        vars(module).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    module.__builtins__ = builtins
    return module, code


def _report(error: BaseException, code: CodeType | None) -> None:
    """Hand the error to the hook, without the frames of this file."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code is not code:
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)


if __name__ == "__main__":
    main()

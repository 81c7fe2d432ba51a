"""The batch that accelerate's finder settles on, where GPT-2's batch of 8 does not fit.

CUDASIM_SKIP_BULK=1 tests/cudasim/run --memory 10GiB python -m benchmarks.batch_finder
"""

import io
from contextlib import redirect_stdout

from accelerate.utils import find_executable_batch_size
from IPython.core.interactiveshell import InteractiveShell

from benchmarks.real_sizes import load, run
from torchdebug._util.sizes import MIB

STEPS = 4


def main() -> None:
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "torchdebug")
    load(shell, "gpt2")
    tokens = shell.user_ns["x"]

    def train(batch: int, variant: str) -> None:
        with redirect_stdout(io.StringIO()):  # IPython keeps the frames of an attempt that failed.
            shell.run_line_magic("memory", "--release")
        shell.user_ns.update(x=tokens[:batch], y=tokens[:batch])
        _, peak = run(shell, variant, STEPS)
        print(f"  {variant:8} batch {batch} {peak / MIB:8,.0f} MiB")

    for variant in ("all", "by hand", "plain"):
        find_executable_batch_size(train, starting_batch_size=len(tokens))(variant)


if __name__ == "__main__":
    main()

"""Parts as plain text."""

import io
import shutil
from collections.abc import Iterable

from torchdebug._util.text import printable
from torchdebug.reports.parts import Heading, Part, Picture, Table, Text
from torchdebug.reports.terminal import Console, Grid, Verbatim

_LEAST_WIDTH = 110
_UNFOLDED_WIDTH = 1000


def to_text(parts: Iterable[Part]) -> str:
    blocks: list[str] = []
    for part in parts:
        if isinstance(part, Table):
            blocks.append(_table(part))
        elif isinstance(part, Heading):
            if blocks:
                blocks.append("")
            blocks.append(printable(part.text))
        elif not isinstance(part, Picture):
            blocks.append(printable(part.text))
    return "\n".join(blocks)


def _table(table: Table) -> str:
    grid = Grid(box=None, padding=(0, 0, 0, 2), show_header=any(table.columns))
    for name in table.columns:
        is_right = name in table.right_aligned
        grid.add_column(_cell(name), justify="right" if is_right else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(_cell, row))
    stream = io.StringIO()
    width = max(shutil.get_terminal_size().columns, _LEAST_WIDTH) if table.may_fold else _UNFOLDED_WIDTH
    Console(file=stream, width=width, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


def _cell(cell: str | Text) -> Verbatim:
    # A rich Text is never read as markup, so a name such as `history[red]` survives.
    return Verbatim(printable(cell.text if isinstance(cell, Text) else cell))

"""The parts of rich that we use. Importing it draws from Python's generator, which training may depend on."""

import random

_state = random.getstate()
try:
    from rich import progress
    from rich.console import Console
    from rich.table import Column
    from rich.table import Table as Grid
    from rich.text import Text as Verbatim
finally:
    random.setstate(_state)

__all__ = ["Column", "Console", "Grid", "Verbatim", "progress"]

"""Starting a turn of a site, unless its loop has shown that it does not train."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from torchdebug.training.rollback.savepoint import Savepoint
from torchdebug.training.sites import Role, Site
from torchdebug.training.turn import Turn

if TYPE_CHECKING:
    from torchdebug.training.engine import Run

# A loop that has not trained for this many turns gets no more savepoints, until it does.
_IDLE_TURNS = 3
_UNWATCHED = (nullcontext(),)


def attempts(
    run: "Run", site: Site, resume: Savepoint | None = None
) -> Iterator[AbstractContextManager[None]]:
    """`for attempt in attempts(...): with attempt: <the site's code>`."""
    if site.role is Role.UNKNOWN and not site.has_trained:
        site.idle_turns = site.idle_turns + 1 if site.events_seen == run.events else 0
        site.events_seen = run.events
        if site.idle_turns > _IDLE_TURNS:
            return iter(_UNWATCHED)
    return Turn(run, site, resume).attempts()

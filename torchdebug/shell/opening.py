"""Opening the right prompt, on the right rank, or none where no one could answer."""

from contextlib import nullcontext

from torchdebug.reports.parts import Heading, Part, Text
from torchdebug.shell import kernel_prompt, ranks
from torchdebug.shell.last_error import SavedLastError
from torchdebug.shell.prompt import Conversation, can_prompt, in_kernel, show
from torchdebug.training.watch.hooks import outside_any_run


def open_prompt(conversation: Conversation, opening: list[Part], error: BaseException | None = None) -> None:
    """Show `opening` and run what is typed until the user leaves. `error` makes it a post-mortem."""
    job = ranks.current_job()
    is_attended = can_prompt()
    if job is not None:
        opening = [Heading(f"On rank {job.rank} of {job.size}:"), *opening]
    if not is_attended:
        show(*opening, Text("No one can answer a prompt here, so none was opened.", "muted"))
    turn = nullcontext(is_attended) if job is None else ranks.turn(job, can_prompt=is_attended, error=error)
    with turn as has_prompt:
        if has_prompt:
            with outside_any_run(), conversation.held():
                _converse(conversation, opening)


def _converse(conversation: Conversation, opening: list[Part]) -> None:
    saved = SavedLastError()
    try:
        if in_kernel():
            kernel_prompt.run(conversation, opening)
        else:
            from torchdebug.shell import terminal_prompt  # It imports prompt_toolkit, which is slow.

            terminal_prompt.run(conversation, opening)
    finally:
        saved.restore()

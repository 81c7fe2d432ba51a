"""What `%config TorchDebug.<name>` sets."""

from traitlets import Bool
from traitlets.config import Configurable


class TorchDebug(Configurable):
    """Settings of the torchdebug extension."""

    explain_errors = Bool(True, help="Explain errors that involve torch.").tag(config=True)
    fold_frames = Bool(
        True, help="Fold library frames in explained errors. Turn it off and run %tb to see them all."
    ).tag(config=True)
    pause_on_interrupt = Bool(
        True, help="Let the stop button pause a %%train_step cell. A second press interrupts it."
    ).tag(config=True)
    release_frames = Bool(
        True,
        help="After running out of memory or an interrupted training cell, release the failed frames "
        "before a cell that does more than look, if they hold much memory.",
    ).tag(config=True)

"""Reading the files that `--snapshot-dir` writes, and other checkpoints from `torch.save`."""

from torchdebug.training.snapshot_files import average, epoch_from_filename, load

__all__ = ["average", "epoch_from_filename", "load"]

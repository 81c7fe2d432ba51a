"""The exceptions that torchdebug raises on its own account."""


class OptionError(ValueError):
    """An option or argument cannot be used. The message is one line, and names the way out."""


class UnavailableError(RuntimeError):
    """This version of torch lacks a private API that a feature needs."""


class PeerFailedError(RuntimeError):
    """Raised on the ranks that did nothing wrong when another rank fails. `rank` is the one at fault."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[type["PeerFailedError"], tuple[str, int]]:
        return type(self), (self.args[0], self.rank)


class SnapshotError(RuntimeError, ValueError):
    """A snapshot cannot be written, read or averaged."""

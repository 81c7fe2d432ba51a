"""The exceptions that torchdebug raises on its own account."""


class OptionError(ValueError):
    """An option or argument cannot be used. The message is one line, and names the way out."""


class UnavailableError(RuntimeError):
    """This version of torch lacks a private API that a feature needs."""

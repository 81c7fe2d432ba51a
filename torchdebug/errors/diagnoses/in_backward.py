"""Any other error in backward: at least say which operation it belongs to."""

from collections.abc import Iterator

from torchdebug.errors.failure import Failure


def diagnose(failure: Failure) -> Iterator[str]:
    location = failure.backward.location if failure.backward else None
    if location is None:
        return
    if location.filename:
        yield f"Backward failed in {location.operation}, which forward made {failure.where(location)}."
    else:
        nearest = f", in or near {location.layer}" if location.path else ""
        yield (
            f"Backward failed in {location.operation}{nearest}. "
            f"`{failure.host.trace}` gives the exact module and line."
        )

"""`--checkpoint all`: finding out whether scopes lower the peak, so that they can step aside if not."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial

from torch import UntypedStorage

from torchdebug._util.sizes import KIB, format_size
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.saved import Slot
from torchdebug.reports.memory import Reading

# Recomputing has to lower the peak by this share, and by this many bytes.
_LEAST_GAIN = 0.05
_LEAST_BYTES = 512 * KIB
# The estimate can be this much too high, so a gain within that is checked by a step with no scopes.
_MOST_ERROR = 0.08
# The first step has no optimizer state yet.
_FIRST_JUDGED = 2


class Benefit(Policy):
    """The policy of `all`. It keeps nothing, and in one step estimates what the peak would be with no scopes.

    At each read in backward, plain autograd would hold what is in use now, plus the saved results that are
    not in memory. If the gain is too small, `is_aside` is set and no scope opens until the inputs grow.
    """

    def __init__(self, read: Callable[[], Reading]) -> None:
        super().__init__()
        self.is_aside = False
        self.is_settled = False
        """Whether scopes stay on for the rest of the run."""
        self.least_gain = ""
        """The gain that scopes failed to reach, for the report: "5%", for example."""
        self._read = read
        self._steps = 0
        self._estimate = 0
        self._seen_peak = 0
        self._most_rise = 0.0
        """If a step with no scopes rises more than this above its resting level, scopes may have helped."""
        self._plain_rise = 0
        """The rise of the last step with no scopes that exceeded `_most_rise`."""
        self._sizes: dict[Hashable, int] = {}
        self._slots: list[weakref.ref[Slot]] = []
        self._missing: int | None = None
        """The bytes of the `_slots` that are not in memory. None if they have to be counted again."""

    @property
    def is_measuring(self) -> bool:
        return not (self.is_settled or self.is_aside) and self._steps + 1 >= _FIRST_JUDGED

    def wants_scope(self, kind: Hashable, size: int) -> bool:
        """Return False if scopes did not help a call of this kind whose inputs had as many elements."""
        if size > self._sizes.get(kind, -1):
            self.is_aside = False
            if self.is_measuring:
                self._sizes[kind] = size
        return not self.is_aside

    def settle(self) -> None:
        self.is_settled = True
        self.is_aside = False

    def saved(self, slot: Slot, storage: UntypedStorage) -> None:
        if self.is_measuring:
            reference = weakref.ref(slot)
            self._slots.append(reference)
            slot.on_read = partial(self._before_read, reference)

    def before_backward(self) -> None:
        if self._slots:
            self._seen_peak = self._read().peak
            self._missing = None
            self._sample()

    def step_ended(self, peak: int | None, allocated: int | None, ceiling: Callable[[], int]) -> None:
        """The figures are None if the step was not measured. `ceiling` gives the most that may be in use."""
        if peak is not None and allocated is not None:
            # The rise is judged, and not the peak, which any growing buffer of the user's would raise.
            if self.is_aside and peak - allocated > self._most_rise:
                self.is_aside = False
                self._plain_rise = peak - allocated
            elif self.is_measuring and self._sizes:
                self._judge(peak, allocated, ceiling())
        self._steps += 1
        self.forget_step()

    def forget_step(self) -> None:
        self._estimate = 0
        self._slots = []

    def _judge(self, peak: int, allocated: int, ceiling: int) -> None:
        """A step has run with scopes. Keep them for good, or step aside."""
        plain = max(self._estimate * (1 - _MOST_ERROR), allocated + self._plain_rise)
        has_room = max(peak, self._estimate) * (1 + _MOST_ERROR) < ceiling
        least_gain = max(peak * _LEAST_GAIN, _LEAST_BYTES)
        if plain < peak + least_gain and has_room:
            self.is_aside = True
            is_in_bytes = least_gain == _LEAST_BYTES
            self.least_gain = format_size(_LEAST_BYTES) if is_in_bytes else f"{_LEAST_GAIN:.0%}"
            self._most_rise = peak + least_gain - allocated
        else:
            self.settle()

    def _before_read(self, reference: "weakref.ref[Slot]") -> None:
        slot = reference()
        if self._slots and slot is not None:
            self._sample(to_come=slot.nbytes)  # The node that reads it makes a gradient of about its size.
            if _missing_bytes(reference):  # A replay follows.
                self._missing = None

    def _sample(self, to_come: int = 0) -> None:
        reading = self._read()
        level = reading.peak if reading.peak > self._seen_peak else reading.allocated + to_come
        self._seen_peak = reading.peak
        if self._missing is None:
            self._slots = [reference for reference in self._slots if _missing_bytes(reference)]
            self._missing = sum(map(_missing_bytes, self._slots))
        self._estimate = max(self._estimate, level + self._missing)


def _missing_bytes(reference: "weakref.ref[Slot]") -> int:
    slot = reference()
    if slot is None or slot.value is None:
        return 0
    return slot.nbytes if slot.value.storage is None and slot.reference() is None else 0

"""Faults in training that raise no error: findings and memory leaks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchdebug._util.sizes import format_size
from torchdebug._util.text import printable


@dataclass(frozen=True)
class Finding:
    kind: str
    """One of those in the manual, such as `uncleared_gradients`."""
    step: int
    message: str
    """What happens, and the fix."""

    def __str__(self) -> str:
        return f"Finding, step {self.step:,}: {printable(self.message)}"


@dataclass(frozen=True)
class Leak:
    device: str
    rate: int
    """Bytes per step."""
    kind: Literal["graphs", "nodes", "tensors", "unknown"]
    """What is kept. `nodes` means graphs after backward: only host memory, at an estimated rate."""
    variable: str
    """Empty if no variable accounts for the growth."""
    function: str
    """The function in which the variable is local, if it is."""
    capacity: int
    """The limit, or else what other processes leave of the device."""
    full_at_step: int
    hooked_layer: str = ""
    """The layer that gains a hook at every step, if one does."""

    def __str__(self) -> str:
        about = "about " if self.kind == "nodes" else ""
        return (
            f"Leak: memory on {self.device} grows by {about}{format_size(self.rate)} per step, and its "
            f"{format_size(self.capacity)} would be full at step {self.full_at_step:,}. "
            f"{printable(' '.join(self._causes()))}"
        )

    def _causes(self) -> Iterator[str]:
        if self.hooked_layer:
            yield (
                f"`{self.hooked_layer}` gains a hook at every step, and none is removed. "
                "Register it once, or call .remove() on its handle."
            )
        is_in_hooks = self.kind == "unknown" or self.variable.endswith("_hooks")
        if not (self.hooked_layer and is_in_hooks):
            yield self._cause()

    def _cause(self) -> str:
        who = f"`{self.variable}` in {self.function}()" if self.function else f"`{self.variable}`"
        caveat = "not the tensor" if self.device == "cpu" else "only .cpu() frees the device"
        to_host = "" if self.device == "cpu" else ".detach().cpu() for a tensor, "
        causes = {
            "graphs": f"{who} keeps each step's tensors with their autograd graph. "
            f"Store .item() for a number; .detach() drops the graph, but {caveat}.",
            "nodes": f"{who} keeps each step's autograd graph, whose nodes stay in host memory after "
            "backward. Store .item() for a number, or .detach() for a tensor.",
            "tensors": f"{who} keeps tensors from every step. Store .item() for a number, "
            f"{to_host}or keep fewer.",
            "unknown": "No variable accounts for it: look for a hook or a library that keeps tensors, "
            "and give it .item() or .detach() values.",
        }
        return causes[self.kind]

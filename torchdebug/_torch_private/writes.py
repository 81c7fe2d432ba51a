"""A dispatch mode that hears of each write before it happens."""

from typing import Any

from torch import Tensor, UntypedStorage

from torchdebug._torch_private.dispatch import OperationMode, put_at_bottom, take_out
from torchdebug._torch_private.operators import Operator, written_by


class WriteMode(OperationMode):
    """For the few operators between a forward pass and its backward. Override `before_write`."""

    is_active = False

    def before_write(self, storage: UntypedStorage, tensor: Tensor, operator: Operator) -> None:
        raise NotImplementedError

    def start(self) -> None:
        if not self.is_active:
            self.is_active = True
            put_at_bottom(self)

    def stop(self) -> None:
        if self.is_active:
            self.is_active = False
            take_out(self)

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.written:
            for tensor in written_by(operator, args, kwargs):
                self._announce(tensor, operator)
        return operator.function(*args, **kwargs)

    def _announce(self, tensor: Tensor, operator: Operator) -> None:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # Sparse, or inside a torch.func transform.
            return
        self.before_write(storage, tensor, operator)

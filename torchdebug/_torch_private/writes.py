"""A dispatch mode that is told of each in-place write before it happens."""

from typing import Any

from torch import Tensor, UntypedStorage

from torchdebug._torch_private.dispatch import OperationMode
from torchdebug._torch_private.operators import Operator, written_by
from torchdebug._torch_private.sharing import any_storage


class WriteMode(OperationMode):
    """For the few operators between a forward pass and its backward. Override `before_write`."""

    def before_write(self, storage: UntypedStorage, tensor: Tensor, operator: Operator) -> None:
        raise NotImplementedError

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.written:
            for tensor in written_by(operator, args, kwargs):
                if (storage := any_storage(tensor)) is not None:
                    self.before_write(storage, tensor, operator)
        return operator.function(*args, **kwargs)

"""How far a step of one of torch's optimizers got, by the names of its frames."""

from types import FrameType


def is_creating_state(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_init_group"


def is_updating(frame: FrameType) -> bool:
    return frame.f_code.co_name.startswith(("_single_tensor_", "_multi_tensor_", "_fused_"))

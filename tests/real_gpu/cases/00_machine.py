"""What the results were measured on, and what torch's copy-on-write flag does there."""

import torch
import transformers

from torchdebug._torch_private.sharing import arm_write_detector, is_unwritten


def check_versions():
    return {
        "card": torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),
        "transformers": transformers.__version__,
    }


def check_the_write_detector():
    def sees(write):
        tensor = torch.ones(1024, device="cuda")
        address = tensor.data_ptr()
        arm_write_detector(tensor)
        assert is_unwritten(tensor)
        write(tensor)
        is_seen = not is_unwritten(tensor)
        assert tensor.data_ptr() == address, "the storage was copied"
        return is_seen

    assert sees(lambda tensor: tensor.data.mul_(2))
    assert sees(lambda tensor: tensor.data_ptr())
    return {"sees foreach kernels": sees(lambda tensor: torch._foreach_mul_([tensor], 2.0))}

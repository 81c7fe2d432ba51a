import torch

from torchdebug import diff


def found(*arguments, **keywords):
    """The kind and layer of each difference."""
    return [(each.kind, each.layer) for each in diff(*arguments, **keywords).differences]


def assert_clean(*arguments, **keywords):
    report = diff(*arguments, **keywords)
    assert "no difference" in str(report), str(report)
    assert not (report.differences or report.cancelled or report.unpaired_candidate), str(report)
    return report


def transpose(layer):
    layer.weight.data = layer.weight.data.mT.contiguous()


@torch.no_grad()
def as_if_trained(model):
    """Move the norms and biases off the constants that they start with."""
    for tensor in model.state_dict().values():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor += 0.2 * torch.rand_like(tensor)
    return model.eval()

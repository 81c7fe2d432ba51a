"""What an operation costs to run again, in bytes of memory traffic.

Costs come from shapes and not from a clock, which on a device would mean waiting for it, and which would
give the same step a different plan each time.
"""

import math

from torch import Tensor

from torchdebug._torch_private.operators import PRODUCTS
from torchdebug.recompute.recipes import Operation

# Arithmetic that the hardware does in the time that it moves one byte.
_CPU_FLOPS_PER_BYTE = 8
_DEVICE_FLOPS_PER_BYTE = 32
# The CPU's generator is serial, and slower than a matrix product.
_CPU_BYTES_PER_RANDOM_NUMBER = 64


def cost_of(operation: Operation, result: Tensor) -> float:
    shapes = [read.geometry[1] for read in operation.reads]
    traffic = result.nbytes + sum(math.prod(shape) for shape in shapes) * result.itemsize
    name = operation.operator.name
    terms = 0
    if name in PRODUCTS:
        terms = shapes[-1][-2]
    elif name == "convolution":
        terms = math.prod(shapes[1][1:])
    elif "attention" in name and len(shapes) > 2:
        terms = 2 * shapes[1][-2]
    elif "rnn" in name:
        terms = 8 * result.shape[-1]
    elif operation.random is not None and result.is_cpu:
        traffic += _CPU_BYTES_PER_RANDOM_NUMBER * result.numel()
    flops_per_byte = _CPU_FLOPS_PER_BYTE if result.is_cpu else _DEVICE_FLOPS_PER_BYTE
    return traffic + 2 * terms * result.numel() / flops_per_byte

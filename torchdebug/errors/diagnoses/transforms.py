"""Diagnoses for a transform of torchvision that is given the wrong kind of image.

They go by the message wherever they can, as that is all that comes back from a DataLoader's worker.
"""

import re
from collections.abc import Iterator

from torchdebug._util.describe import is_tensor
from torchdebug._util.text import counted
from torchdebug.errors.failure import Failure, shape_of

_NORMALIZE = ("normalize", "normalize_image")
_IN_A_WORKER = re.compile(r'torchvision[/\\]transforms[/\\].*", line \d+, in (\w+)')
_CHANNELS = (
    re.compile(
        r"shape \[(?:\d+, )*(\d+), \d+, \d+\] doesn't match the broadcast shape \[(?:\d+, )*(\d+), \d+, \d+\]"
    ),
    re.compile(r"size of tensor a \((\d+)\) must match the size of tensor b \((\d+)\)"),
)
_GIVEN = re.compile(r"(?:Got|Unexpected type) <class '([\w.]+)'>")
_SCALE = "`transforms.ConvertImageDtype(torch.float32)`, which also scales it to between 0 and 1"
_RGB = '`image.convert("RGB")`'
_MOST_CHANNELS = 4


def diagnose(failure: Failure) -> Iterator[str]:
    frame = failure.inside("torchvision.transforms")
    functions = [frame.code.co_name] if frame else _IN_A_WORKER.findall(failure.message)
    if not functions:
        return
    message = failure.message.strip().rpartition("\n")[2]
    given = found[1] if (found := _GIVEN.search(message)) else ""
    if re.search(r"ToTensor(\.__init__)?\(\) takes", message):
        yield "`ToTensor` is a class, so the image went to its constructor. Write `ToTensor()`."
    elif functions[-1] in _NORMALIZE or "Normalize() does not support PIL" in message:
        yield from _normalize(failure, message, given)
    elif functions[-1] == "to_tensor":
        yield from _to_tensor(given)
    elif given == "numpy.ndarray":
        yield "This transform takes a PIL image or a tensor, not a NumPy array. Put `ToTensor()` before it."


def _to_tensor(given: str) -> Iterator[str]:
    if given == "torch.Tensor" or given.startswith("torchvision.tv_tensors"):
        yield (
            "ToTensor was given an image that is a tensor already, so leave it out. "
            f"If the tensor is uint8, use {_SCALE}."
        )
    elif given == "str" or given.startswith("pathlib"):
        yield "ToTensor was given the name of a file. Open it first, with `PIL.Image.open(path)`."
    elif given in ("list", "dict", "tuple"):
        yield f"ToTensor was given a {given}, but it takes one image. Apply the transform to each image."


def _normalize(failure: Failure, message: str, given: str) -> Iterator[str]:
    if "PIL" in message or given == "numpy.ndarray":
        what = "a NumPy array" if given == "numpy.ndarray" else "a PIL image"
        yield f"Normalize was given {what}, but it takes a tensor. Put `ToTensor()` before it."
    elif "should be a float tensor" in message:
        advice = f"Before it, put {_SCALE}." if "uint8" in message else "Convert it with `.float()`."
        yield f"Normalize takes a floating-point image. {advice}"
    elif re.search(r"Expected tensor to be a tensor image.*\[\d+, \d+\]", message):
        yield "Normalize takes [channels, height, width]. For a grey image, add the channel: `.unsqueeze(0)`."
    elif sizes := next(filter(None, (pattern.search(message) for pattern in _CHANNELS)), None):
        yield _other_channels(failure, int(sizes[1]), int(sizes[2]))


def _other_channels(failure: Failure, channels: int, means: int) -> str:
    start = f"Normalize has values for {means} channels, but the image has {counted(channels, 'channel')}."
    frame = failure.inside("torchvision.transforms", *_NORMALIZE)
    image = frame.locals.get("tensor", frame.locals.get("image")) if frame else None
    if is_tensor(image) and channels > _MOST_CHANNELS and shape_of(image)[-1] == means:
        return (
            f"The image is {shape_of(image)}, but Normalize takes the channels first. Use `.movedim(-1, -3)`."
        )
    if (channels, means) == (1, 3):
        return f"{start} Give it one mean and one std if all images are grey, or else load them with {_RGB}."
    if (channels, means) == (4, 3):
        return f"{start} If the fourth is transparency, as in many PNG files, load them with {_RGB}."
    return f"{start} It takes [channels, height, width], and a mean and a std for each channel."

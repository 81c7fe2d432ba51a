"""How long listing 10,000 variables takes, as text and as HTML. The target is under a second."""

import time
from collections.abc import Callable

import torch

from torchdebug import Namespace

COUNT, TARGET = 10_000, 1.0
KINDS: dict[str, Callable[[int], object]] = {
    "numbers": lambda index: index,
    "small tensors": lambda index: torch.randn(8, 8),
    "large tensors": lambda index: torch.zeros(1024).expand(2**14, 1024),
    "modules": lambda index: torch.nn.Linear(2, 2),
    "lists of tensors": lambda index: [torch.zeros(2)] * 100,
    "nested data": lambda index: {"a": [[index] * 20] * 20, "b": object()},
    "objects": lambda index: type("Thing", (), {})(),
}


def main() -> None:
    makers = list(KINDS.values())
    Namespace({"x": torch.zeros(1)})._repr_html_()  # The first call imports the renderers.
    slowest = 0.0
    for name, make in (KINDS | {"all of these": lambda index: makers[index % len(makers)](index)}).items():
        namespace = Namespace({f"v{index}": make(index) for index in range(COUNT)})
        seconds = []
        for render in (namespace.__str__, namespace._repr_html_):
            start = time.process_time()
            render()
            seconds.append(time.process_time() - start)
        print(f"{name:18} text {seconds[0]:.2f} s   HTML {seconds[1]:.2f} s")
        slowest = max(slowest, *seconds)
    raise SystemExit(slowest > TARGET)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()

"""Starting several ranks on this machine, over loopback."""

import sys

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def launcher(ranks):
    """Return the arguments that make Python run torchrun.

    It binds a free port itself. One that we chose for it could be taken while it imports torch.
    """
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]

"""What a run knows. Each piece has one owner in this package, and everything else reads it from there."""

from collections.abc import Mapping
from typing import Any

from torchdebug.training.events import Subscribers
from torchdebug.training.options import Options
from torchdebug.training.state.decisions import DecisionLog
from torchdebug.training.state.epochs import Epochs
from torchdebug.training.state.layers import LayerHistory
from torchdebug.training.state.models import Models
from torchdebug.training.state.monitor import Monitor
from torchdebug.training.state.steps import Steps


class RunState:
    """The owners of a run's state. They publish their events to `subscribers`, which is filled in later."""

    def __init__(self, options: Options, namespace: Mapping[str, Any], subscribers: Subscribers) -> None:
        self.options = options
        self.namespace = namespace
        """The user's global variables."""
        self.log = DecisionLog(subscribers)
        self.monitor = Monitor(options.limit)
        self.models = Models(options, subscribers)
        self.steps = Steps(options, self.monitor, self.models, subscribers)
        self.layers = LayerHistory()
        self.epochs = Epochs(options, self.steps, self.monitor, self.log, subscribers)

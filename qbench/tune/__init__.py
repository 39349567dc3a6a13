"""The autotuner: it times functions that do the same job, and remembers the fastest for each machine."""

from qbench.tune._cache import Winner, clear, winners
from qbench.tune._errors import TuningError
from qbench.tune._tuner import Tuner, enabled

__all__ = ["Tuner", "TuningError", "Winner", "clear", "enabled", "winners"]

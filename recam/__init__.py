"""Train and score cloze readers for SemEval-2021 Task 4 (ReCAM) on Ray.

The names here, the commands and the files that they write are the public interface. The modules are internal.
"""

from recam.api.jobs import read_predictions, rollback, score, status, summarize, train, vacuum
from recam.api.predictor import Prediction, Predictor, load, score_dataset
from recam.core.environment import VERSION
from recam.core.errors import GateError, RecamError, UsageError

__version__ = VERSION
__all__ = [
    "GateError",
    "Prediction",
    "Predictor",
    "RecamError",
    "UsageError",
    "load",
    "read_predictions",
    "rollback",
    "score",
    "score_dataset",
    "status",
    "summarize",
    "train",
    "vacuum",
]

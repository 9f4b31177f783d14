"""The table of systems. A system is a chain of stages, each of which takes the rows that the last one left open."""

from recam.systems.classifier import Classifier
from recam.systems.mlm import Mlm
from recam.systems.stage import Stage
from recam.systems.top5 import Top5

DEFAULT_SYSTEM = "mlm"

SYSTEMS: dict[str, tuple[type[Stage], ...]] = {
    "mlm": (Mlm,),
    "top5": (Top5,),
    "classifier": (Classifier,),
    "cascade": (Top5, Classifier),
}

STAGES = {stage.name: stage for stages in SYSTEMS.values() for stage in stages}

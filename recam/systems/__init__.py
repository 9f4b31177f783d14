"""The table of systems. A system is a chain of stages, each of which takes the rows that the last one left open.

The table names each stage's class and does not import it, so that a driver can plan a run without torch.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from recam.settings import Context

if TYPE_CHECKING:
    from recam.systems.stage import Stage


@dataclass(frozen=True)
class StageKind:
    name: str
    path: str
    default_context: Context
    default_max_tokens: int | None = None
    needs_training: bool = False

    @property
    def stage_class(self) -> "type[Stage]":
        return resolve_name(f"{__name__}.{self.path}")


_MLM = StageKind("mlm", "mlm:Mlm", Context.PASSAGE)
_TOP5 = StageKind("top5", "top5:Top5", Context.FIT)
_CLASSIFIER = StageKind("classifier", "classifier:Classifier", Context.SUMMARY, 128, needs_training=True)

DEFAULT_SYSTEM = "mlm"

SYSTEMS: dict[str, tuple[StageKind, ...]] = {
    "mlm": (_MLM,),
    "top5": (_TOP5,),
    "classifier": (_CLASSIFIER,),
    "cascade": (_TOP5, _CLASSIFIER),
}

STAGES = {stage.name: stage for stages in SYSTEMS.values() for stage in stages}

"""A running job shows its progress among Ray's own metrics, as ray_recam_done and ray_recam_total."""

from ray.util.metrics import Gauge


class ProgressGauges:
    def __init__(self, output: str) -> None:
        self._output, tags = output, ("output", "phase")
        self._done = Gauge("recam_done", "How much of a phase of a job is done.", tags)
        self._total = Gauge("recam_total", "How much work that is in all.", tags)

    def show(self, phase: str, done: int, total: int) -> None:
        tags = {"output": self._output, "phase": phase}
        self._done.set(done, tags)
        self._total.set(total, tags)

"""The scoring job as a run of a scaling experiment."""

import json
import uuid
from typing import Any

from recam.cluster.placement import Placement
from recam.core.digests import digest
from recam.core.flags import build
from recam.core.formats import ANY_SUBTASK, SystemSpec
from recam.core.options import ScoreOptions
from recam.experiments.options import ScaleOptions
from recam.experiments.scale_figures import ScalingRun
from recam.experiments.timed_run import timed_scoring
from recam.inference.choose import choose_systems
from recam.outputs.runs import FinishedRun
from recam.storage import files


class ScoringRuns:
    def __init__(self, options: ScaleOptions, scratch: str) -> None:
        stand_in = {ANY_SUBTASK: SystemSpec(name="stand-in", stages=(), summarizer=None)}
        self._systems = stand_in if options.simulate else choose_systems(options.system, options.choices, [])
        self._options, self._scratch = options, scratch
        self._last: dict[str, Any] = {}  # run.json

    def run(self, placement: Placement, shards: list[str]) -> ScalingRun:
        output = files.join(self._scratch, uuid.uuid4().hex)  # a new one holds no result and no summary
        scoring = build(ScoreOptions, self._options.execution, inputs=shards, output=output)
        timed, run = timed_scoring(scoring, self._systems, placement, self._options.simulate)
        self._last = run.description
        agreement = (0, 0) if self._options.simulate else self._compare(run)
        rows = run.counts.scored.total()
        files.delete_matching(output, ".*")
        return ScalingRun(placement.workers, rows, timed.startup_seconds, timed.seconds, *agreement)

    def describe(self) -> dict[str, Any]:
        hardware = {name: value for name, value in self._last["hardware"][0].items() if name != "workers"}
        return {"settings": self._last["settings"], "hardware": hardware}

    def _compare(self, run: FinishedRun) -> tuple[int, int]:
        """Return how many rows were compared with the first answers to their shard, and how many of those agree."""
        compared = agreeing = 0
        for uri, version in run.shards.items():
            ours = [row for part in version.parts for row in run.read(part, ["prediction"]).predictions()]
            answers, first = (
                {(row["row"], row["prediction"]) for row in ours},
                files.join(self._scratch, "first", digest(uri)),
            )
            if not (stored := files.read_versioned(first)):
                files.write(first, json.dumps(list(answers)).encode())
                continue
            theirs = set(map(tuple, json.loads(stored[0])))
            compared += max(len(answers), len(theirs))
            agreeing += len(answers & theirs)
        return compared, agreeing

"""Run the scoring job as one run of a scaling experiment."""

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
    """`ScoringRuns` times the scoring job again and again, and compares each run's answers with the first run's."""

    def __init__(self, options: ScaleOptions, scratch: str) -> None:
        stand_in = {ANY_SUBTASK: SystemSpec(name="stand-in", stages=(), summarizer=None)}
        self._systems = stand_in if options.simulate else choose_systems(options.system, options.choices, [])
        self._options, self._scratch = options, scratch
        self._last: dict[str, Any] = {}  # run.json

    def run(self, placement: Placement, shards: list[str]) -> ScalingRun:
        """Time one scoring job over the input files with the given workers, and return its timing.

        The result also says how many of its answers agree with the first run's. The job writes to a new folder, which
        is deleted afterwards.
        """
        output = files.join(self._scratch, uuid.uuid4().hex)  # a new one holds no result and no summary
        scoring = build(ScoreOptions, self._options.execution, inputs=shards, output=output)
        timed, run = timed_scoring(scoring, self._systems, placement, self._options.simulate)
        self._last = run.description
        agreement = (0, 0) if self._options.simulate else self._compare(run)
        rows = run.counts.scored.total()
        files.delete_matching(output, ".*")
        return ScalingRun(placement.workers, rows, timed.startup_seconds, timed.seconds, *agreement)

    def describe(self) -> dict[str, Any]:
        """Return the settings and the hardware of the last run, as scale.json stores them."""
        hardware = {name: value for name, value in self._last["hardware"][0].items() if name != "workers"}
        return {"settings": self._last["settings"], "hardware": hardware}

    def _compare(self, run: FinishedRun) -> tuple[int, int]:
        """Compare a scoring run's answers with the first run's, and return how many were compared and how many agree.

        The answers to an input file that no earlier run has scored are stored for later comparisons.
        """
        compared = agreeing = 0
        for uri, version in run.shards.items():
            rows = [row for part in version.parts for row in run.read(part, ["prediction"]).predictions()]
            answers = {(row["row"], row["prediction"]) for row in rows}
            first_file = files.join(self._scratch, "first", digest(uri))
            stored = files.read_versioned(first_file)
            if not stored:
                files.write(first_file, json.dumps(list(answers)).encode())
                continue
            first_answers = set(map(tuple, json.loads(stored[0])))
            compared += max(len(answers), len(first_answers))
            agreeing += len(answers & first_answers)
        return compared, agreeing

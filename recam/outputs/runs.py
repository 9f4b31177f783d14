"""Reading a finished run's results, one slice at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest
from operator import itemgetter
from typing import Any

from recam.core.breakdown import Breakdown, confidence_of
from recam.core.errors import RecamError, UsageError
from recam.core.formats import MetricsDocument, RunDocument, ScoreSettings
from recam.core.metrics import Counts
from recam.core.records import Rejection, chunks
from recam.outputs import results
from recam.outputs.inventory import PUBLISHED, Inventory, ScoredShard
from recam.outputs.predictions import PredictionRow, read_slice, read_surest_mistakes
from recam.outputs.slices.columns import SCHEMA, decode_kept
from recam.storage import files, swap
from recam.storage.documents import read_document
from recam.storage.files import File

MOST_GROUPS = 10_000  # the values of one column that rows are counted by


@dataclass(frozen=True)
class FinishedRun:
    folder: str
    description: dict[str, Any]  # run.json
    metrics: dict[str, Any]
    shards: list[ScoredShard]

    @classmethod
    def open(cls, location: str) -> "FinishedRun":
        folder = files.normalize(location)
        swap.settle(folder)
        if not (metrics := read_document(files.join(folder, results.METRICS), MetricsDocument)):
            raise UsageError(f"{folder} holds no finished run. Give the --output of a `recam score` that has ended.")
        if not (description := read_document(files.join(folder, results.RUN), RunDocument)):
            raise UsageError(f"{folder} lacks {results.RUN}. Run the scoring command again, which writes it.")
        inventory = Inventory(folder)
        for file in inventory.damaged.values():
            raise RecamError(f"{file.uri} is damaged. Run the scoring command again, which mends that.")
        run = cls(folder, description, metrics, list(inventory.scored_shards(inventory.published).values()))
        if lacking := run.counts.scored.keys() - metrics["subtasks"].keys():
            raise UsageError(f"{folder}/{results.METRICS} lacks subtask {min(lacking)}. Run the scoring command again.")
        found, expected = run.counts.rows, run.metrics["rows"]["read"]
        if found != expected:
            raise UsageError(
                f"{folder} holds {found:,} rows, where its run left {expected:,}. "
                "Run the scoring command again, which mends that."
            )
        return run

    @cached_property
    def settings(self) -> ScoreSettings:
        return ScoreSettings.model_validate(self.description["settings"])

    @cached_property
    def counts(self) -> Counts:
        return Counts.total(shard.counts for shard in self.shards)

    @cached_property
    def breakdown(self) -> Breakdown:
        return Breakdown.total((shard.summary.total.breakdown for shard in self.shards), MOST_GROUPS)

    @cached_property
    def columns(self) -> list[str]:
        """recam's own, and the kept ones."""
        kinds = {kind for shard in self.shards for kind in shard.summary.total.kept}
        return [*SCHEMA.names, *dict.fromkeys(name for kind in kinds for name in decode_kept(kind).names)]

    def require_answers(self) -> "FinishedRun":
        if self.settings.summaries:
            raise UsageError(f"{self.folder} holds summaries, and no answers. Give the --output of `recam score`.")
        return self

    @cached_property
    def sources(self) -> list[str]:
        return sorted({shard.source for shard in self.shards})

    def require_exact_inputs(self) -> None:
        """Else the rows' numbers would be off."""
        if self.settings.limit:
            raise UsageError(f"{self.folder} holds only a sample. Score without --limit.")
        if vanished := self.metrics.get("vanished"):
            raise UsageError(
                f"{self.folder} also holds the rows of {vanished:,} shards that were not among its last run's inputs. "
                "Score again with all the inputs, or with --prune."
            )
        for file in self.metrics.get("unreadable", []):
            raise UsageError("{source} could not be read: {reason}. Mend it, and score again.".format(**file))
        for hold in self.metrics.get("held", []):
            raise UsageError(f"A gate holds {hold['rows']:,} rows of {self.folder} back. Mend them, or pass --accept.")

    def predictions(
        self, subtask: str | None = None, by: Sequence[str] = (), columns: Sequence[str] | None = None
    ) -> Iterator[PredictionRow]:
        """Yield the rows by source and row. `by` is as for `read_slice`. Reading only some `columns` is faster."""
        wanted = ["row", "subtask", *columns] if columns else None
        for shard in self._in_order:
            for file in shard.slices.values() if subtask is None or shard.counts.scored[subtask] else ():
                rows, _ = read_slice(self._uri(file), wanted, by)
                yield from (row for row in rows if subtask in (None, row["subtask"]))

    def rejections(self) -> Iterator[Rejection]:
        for shard in self._in_order:
            for file in shard.slices.values() if shard.counts.rejected else ():
                yield from read_slice(self._uri(file), ["row"])[1].rejections

    def numbered(self, by: Sequence[str] = ()) -> Iterator[tuple[str, int, PredictionRow | None]]:
        """Each row's subtask, and its number there, through the shards in name order. None is a rejected row."""
        self.require_exact_inputs()
        numbers: Counter[str] = Counter()
        for shard in self._in_order:
            for file in shard.slices.values():
                predictions, footer = read_slice(self._uri(file), by=by)
                rows: list[tuple[int, str, PredictionRow | None]] = [
                    (row["row"], row["subtask"], row) for row in predictions
                ]
                rows += [(rejection.row, _only_subtask(shard), None) for rejection in footer.rejections]
                for _, subtask, row in sorted(rows, key=itemgetter(0)):
                    yield subtask, numbers[subtask], row
                    numbers[subtask] += 1

    def surest_mistakes(self, count: int, subtask: str | None = None) -> list[PredictionRow]:
        """Slices are opened in the order of their own surest mistakes, until no other can have a surer one."""
        with_mistakes = (
            (confidence, file)
            for shard in self._in_order
            for confidence, file in zip(shard.summary.surest_mistakes, shard.slices.values(), strict=True)
            if confidence is not None and (subtask is None or shard.counts.labelled[subtask])
        )
        # A slice's surest mistake may be of another subtask, and then any slice may be needed.
        slices = nlargest(self.counts.rows if subtask else count, with_mistakes, itemgetter(0))
        surest: list[PredictionRow] = []
        for some in chunks(slices, min(count, files.PARALLEL_REQUESTS)):
            if len(surest) == count and some[0][0] <= confidence_of(surest[-1]):
                break
            found = read_surest_mistakes([self._uri(file) for _, file in some], count, subtask)
            surest = nlargest(count, surest + found, confidence_of)
        return surest

    @cached_property
    def _in_order(self) -> list[ScoredShard]:
        return sorted(self.shards, key=lambda shard: (shard.source, shard.origin))

    def _uri(self, file: File) -> str:
        """A run that has just published knows its slices by where they were."""
        return files.join(self.folder, PUBLISHED, files.basename(file.uri))


def _only_subtask(shard: ScoredShard) -> str:
    """A rejected row has none of its own."""
    if len(shard.counts.scored) != 1:
        raise UsageError(
            f"The subtask of the rejected rows of {shard.source} is not known, so later rows cannot be numbered. "
            "Mend those rows, and score again."
        )
    return next(iter(shard.counts.scored))

"""Getting slices scored on Ray Data, in as many rounds as it takes.

Ray does not retry a slice whose worker died: it would wait for ever for a node that never returns, and would repeat
for ever a row that kills its process. The slice is left uncommitted, and the next round takes it up.
"""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from recam.cluster import connection
from recam.cluster.actors import on_actors
from recam.cluster.failures import keep_failing, last_line, worker_errors
from recam.cluster.monitor import Watcher, watching
from recam.cluster.paths import shared_paths
from recam.cluster.placement import Placement, place
from recam.core.errors import NotVisible, RecamError, ShardError, TunedPathError
from recam.core.settings import Caches, Hardware, ScoreJob
from recam.experiments.timed_run import Trial
from recam.experiments.timed_worker import TrialActor
from recam.inputs.slices import PIECE_BYTES
from recam.outputs.results import Results
from recam.report.progress import Meter
from recam.scoring.crash_tracker import Witness
from recam.scoring.planning import survey_shards
from recam.scoring.slice_tasks import Order, Terms
from recam.scoring.worker import Briefing, Receipt, ScoreActor
from recam.storage import files
from recam.systems import GPU_GROUP_ROWS

_GROUPS_AT_ONCE = 2  # one has the models, while the other is being read, tokenized or written
_FRUITLESS_ROUNDS = 4
_LOSSES_PER_WORKER = 8  # then a round ends, or workers that die as they start would be offered every slice in turn
_SLICE_BYTES = 32 << 10  # of the smallest slice of ordinary rows, compressed or not

log = logging.getLogger(__name__)


def score_shards(
    job: ScoreJob, results: Results, terms: Terms, caches: Caches, trial: Trial | None
) -> tuple[list[dict[str, Any]], list[ShardError]]:
    """Returns the kinds of hardware that did the work, and the shards that could not be read."""
    # The largest shards first, so that no worker ends the job alone on a long slice.
    work = sorted(results.work(job.retry_rejected), key=lambda one: -one.shard.size)
    models = [model.name for model in results.settings.models if not model.on_hub]
    with connection.connected(job.hardware.verbose), worker_errors():
        slices = job.hardware.workers or sum(math.ceil((one.shard.size + 1) / _SLICE_BYTES) for one in work)
        placement = trial.placement if trial else _place(job.hardware, slices)
        with (
            shared_paths([results.folder, *caches.folders], models) as paths,
            watching(job.hardware, placement) as watcher,
            Meter("rows") as meter,
        ):
            log.info("Shards to cut into slices: %d.", len(work))
            results.begin()
            briefing = Briefing(ray.put(terms), job.hardware, paths, caches, trial, watcher.watch)
            found = survey_shards(work, placement, watcher.watch, ray.put(results.by_anchor()), briefing.terms)
            unreadable = [
                _of_one_shard(own, [one.shard.uri]) for one, own in found.items() if isinstance(own, RecamError)
            ]
            orders = [order for one in work if isinstance(own := found[one], list) for order in own]
            rounds = _Rounds(briefing, orders, meter, watcher)
            if orders:
                rounds.run()
    return rounds.hardware, unreadable + list(rounds.unreadable.values())


def _place(hardware: Hardware, slices: int) -> Placement:
    placement = place(hardware)
    return place(replace(hardware, workers=slices)) if placement.workers > slices else placement


def _of_one_shard(error: RecamError, shards: Collection[str]) -> ShardError:
    """Raises any other."""
    if isinstance(error, NotVisible) and error.path in shards and not files.stat(error.path):  # no node has it any more
        return ShardError(error.path, "it vanished while the run went on")
    if isinstance(error, ShardError):
        return error
    raise error


def grouped(orders: Sequence[Order], placement: Placement, crashed: Collection[str]) -> list[list[Order]]:
    """What a worker scores together. A GPU needs more rows than a small slice has, and every worker needs some.

    A slice that was in a crash goes alone, so that the next crash shows whether it was the cause.
    """
    share = sum(order.part.rows for order in orders) // (_GROUPS_AT_ONCE * placement.workers) + 1
    enough = share if placement.use_gpu else 0
    groups: list[list[Order]] = []
    rows, size, is_open = 0, 0, False
    for order in orders:
        is_too_large = rows + order.part.rows > GPU_GROUP_ROWS or size + order.part.size > PIECE_BYTES
        if not is_open or order.destination in crashed or is_too_large:
            groups.append([])
            rows, size = 0, 0
        groups[-1].append(order)
        rows, size = rows + order.part.rows, size + order.part.size
        is_open = rows < enough and order.destination not in crashed
    return groups


class _Rounds:
    def __init__(self, briefing: Briefing, orders: list[Order], meter: Meter, watcher: Watcher) -> None:
        self._briefing, self._meter, self._watcher = briefing, meter, watcher
        self._open = {order.destination: order for order in orders}
        self._total, self._done = sum(order.part.rows for order in orders), 0
        self.hardware: list[dict[str, Any]] = []
        self.unreadable: dict[str, ShardError] = {}

    def run(self) -> None:
        witness: Any = ray.remote(Witness).options(**connection.beside_driver()).remote()
        trial, fruitless, progress = self._briefing.trial, 0, (len(self._open), 0)
        placement = trial.placement if trial else _place(self._briefing.hardware, len(self._open))
        log.info("Scoring %d rows on %s.", self._total, placement)
        self._meter.restart()
        self._meter.show(0, self._total)
        isolating, crashed = False, frozenset[str]()
        while True:
            groups = grouped(list(self._open.values()), placement, crashed)
            failure = self._round(groups, placement, witness, 1 if isolating else _GROUPS_AT_ONCE)
            self._forget_committed()
            if not self._open:
                return
            news = ray.get(witness.news.remote())
            isolating, crashed = news.has_suspects, news.crashed
            earlier, progress = progress, (len(self._open), news.rows_tried_alone)
            fruitless = fruitless + 1 if progress == earlier else 0
            cause = news.last_error or self._watcher.last_stall() or failure or "their processes die"
            if fruitless == _FRUITLESS_ROUNDS and placement.use_gpu and self._briefing.hardware.tuned_gpu:
                self._give_up_tuning(f"workers on the tuned path kept failing: {cause}")
                fruitless = 0
            if fruitless == _FRUITLESS_ROUNDS:
                raise keep_failing(cause)
            log.warning("Workers failed, and left %d slices unfinished. Trying those again.", len(self._open))
            # The pool may have lost a node, and then works with the actors that it can start.
            placement = placement.at_most(len(self._open))

    def _give_up_tuning(self, reason: str) -> None:
        self._briefing = replace(self._briefing, hardware=self._briefing.hardware.untuned(reason))

    def _round(self, groups: list[list[Order]], placement: Placement, witness: Any, at_once: int) -> str | None:
        """Returns Ray's reason, if it ended the round early."""
        try:
            for outcome in _run(groups, self._briefing, placement, witness, at_once):
                if isinstance(outcome, TunedPathError):
                    self._give_up_tuning(outcome.reason)
                    return outcome.reason
                if isinstance(outcome, RecamError):
                    error = _of_one_shard(outcome, {order.part.shard.uri for order in self._open.values()})
                    self.unreadable[error.source] = error
                else:
                    self._note(outcome, placement)
        except RayError as failure:
            log.debug("%s", failure)
            return last_line(failure)
        return None

    def _note(self, receipt: Receipt, placement: Placement) -> None:
        self._done += self._open.pop(receipt.destination).part.rows
        if not any(kind == receipt.hardware | {"workers": kind["workers"]} for kind in self.hardware):
            self.hardware.append({**receipt.hardware, "workers": placement.workers})
            if reason := receipt.hardware.get("fallback"):
                log.warning("A worker uses Transformers' layers, since %s.", reason)
        self._meter.show(self._done, self._total)

    def _forget_committed(self) -> None:
        """A worker may have died between its commit and its receipt."""
        folders = {uri.rpartition("/")[0] for uri in self._open}
        present = {file.uri for folder in folders for file in files.walk(folder)}
        for uri, order in list(self._open.items()):
            if order.part.shard.uri in self.unreadable or (uri in present and not order.again):
                self._done += self._open.pop(uri).part.rows


def _run(
    groups: list[list[Order]], briefing: Briefing, placement: Placement, witness: Any, at_once: int
) -> Iterator[Receipt | RecamError]:
    actor, losses = TrialActor if briefing.trial else ScoreActor, _LOSSES_PER_WORKER * placement.workers
    arguments = briefing, placement, witness
    return on_actors(actor, arguments, groups, placement, briefing.hardware.verbose, at_once, losses=losses)

"""Getting slices scored on Ray Data, in as many rounds as it takes.

Ray does not retry a slice whose worker died: it would wait for ever for a node that never returns, and would repeat
for ever a row that kills its process. The slice is left uncommitted, and the next round takes it up.
"""

import logging
import pickle
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import ray
import ray.data
from ray.exceptions import RayError

from recam.engine import cluster
from recam.engine.capacity import Placement, place
from recam.engine.failures import last_line, worker_errors
from recam.engine.paths import require_visible, shared_paths
from recam.engine.score_actor import Briefing, Receipt, ScoreActor
from recam.engine.slice_work import Order, Terms, survey
from recam.engine.trial import Trial
from recam.engine.trial_actor import TrialActor
from recam.engine.witness import Witness
from recam.errors import RecamError, ShardError, TunedPathError
from recam.report.progress import Meter
from recam.settings import Caches, Hardware, ScoreJob
from recam.store import files
from recam.store.files import File
from recam.store.results import Results, ShardWork
from recam.systems import GPU_GROUP_ROWS

_GROUPS_AT_ONCE = 2  # one has the models, while the other is being read, tokenized or written
_FRUITLESS_ROUNDS = 4
_LOSSES_PER_WORKER = 8  # then a round ends, or workers that die as they start would be offered every slice in turn
_CUTS_AT_ONCE = 256

log = logging.getLogger(__name__)


def score_shards(
    job: ScoreJob, results: Results, terms: Terms, caches: Caches, trial: Trial | None
) -> tuple[list[dict[str, Any]], list[ShardError]]:
    """Returns the kinds of hardware that did the work, and the shards that could not be read."""
    work = results.work(job.retry_rejected)
    inputs = [one.shard.uri for one in work] + [model.name for model in results.settings.models if not model.on_hub]
    with cluster.connected(job.hardware.verbose), worker_errors():
        place(job.hardware)  # an impossible request fails here, before any shard is read
        with shared_paths([results.folder, *caches.folders], inputs) as paths, Meter("rows") as meter:
            log.info("Shards to cut into slices: %d.", len(work))
            results.begin()
            briefing = Briefing(ray.put(terms), job.hardware, paths, caches, trial)
            orders, unreadable = _orders(work, ray.put(results.by_anchor()), briefing.terms)
            rounds = _Rounds(briefing, orders, meter)
            if orders:
                rounds.run()
    return rounds.hardware, unreadable + list(rounds.unreadable.values())


def _orders(work: list[ShardWork], by_anchor: Any, terms: Any) -> tuple[list[Order], list[ShardError]]:
    """The largest shards first, so that no worker ends the job alone on a long slice, and each in its own order."""
    work = sorted(work, key=lambda one: -one.shard.size)
    orders: list[Order] = []
    unreadable = []
    for start in range(0, len(work), _CUTS_AT_ONCE):
        for found in ray.get([_survey.remote(one, by_anchor, terms) for one in work[start : start + _CUTS_AT_ONCE]]):
            if isinstance(found, ShardError):
                unreadable.append(found)
            else:
                orders += found
    return orders, unreadable


@ray.remote
def _survey(work: ShardWork, by_anchor: dict[int, list[File]], terms: Terms) -> list[Order] | ShardError:
    require_visible([work.shard.uri, terms.claim.uri])
    try:
        return survey(work, by_anchor, terms)
    except ShardError as error:
        return error


def grouped(orders: Sequence[Order], placement: Placement, crashed: Collection[str]) -> list[list[Order]]:
    """What a worker scores together. A GPU needs more rows than a small slice has, and every worker needs some.

    A slice that was in a crash goes alone, so that the next crash shows whether it was the cause.
    """
    share = sum(order.part.rows for order in orders) // (_GROUPS_AT_ONCE * placement.workers) + 1
    enough = share if placement.use_gpu else 0
    groups: list[list[Order]] = []
    rows, is_open = 0, False
    for order in orders:
        if not is_open or order.destination in crashed or rows + order.part.rows > GPU_GROUP_ROWS:
            groups.append([])
            rows = 0
        groups[-1].append(order)
        rows += order.part.rows
        is_open = rows < enough and order.destination not in crashed
    return groups


class _Rounds:
    def __init__(self, briefing: Briefing, orders: list[Order], meter: Meter) -> None:
        self._briefing, self._meter = briefing, meter
        self._open = {order.destination: order for order in orders}
        self._total, self._done = sum(order.part.rows for order in orders), 0
        self.hardware: list[dict[str, Any]] = []
        self.unreadable: dict[str, ShardError] = {}

    def run(self) -> None:
        witness: Any = ray.remote(Witness).options(**cluster.beside_driver()).remote()
        hardware, fruitless, progress = self._briefing.hardware, 0, (len(self._open), 0)
        placement = self._place(hardware)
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
            cause = news.last_error or failure or "their processes die"
            if fruitless == _FRUITLESS_ROUNDS and placement.use_gpu and self._briefing.hardware.tuned_gpu:
                self._give_up_tuning(f"workers on the tuned path kept failing: {cause}")
                fruitless = 0
            if fruitless == _FRUITLESS_ROUNDS:
                raise RecamError(
                    f"Workers keep failing, whatever the rows: {cause}.\n"
                    "Check their memory, or see more with --verbose. The same command goes on from the last commit."
                )
            log.warning("Workers failed, and left %d slices unfinished. Trying those again.", len(self._open))
            # The pool may have lost a node, and then works with the actors that it can start.
            placement = replace(placement, workers=min(placement.workers, len(self._open)))

    def _give_up_tuning(self, reason: str) -> None:
        self._briefing = replace(self._briefing, hardware=self._briefing.hardware.untuned(reason))

    def _place(self, hardware: Hardware) -> Placement:
        if self._briefing.trial:
            return self._briefing.trial.placement
        placement = place(hardware)
        return place(replace(hardware, workers=len(self._open))) if placement.workers > len(self._open) else placement

    def _round(self, groups: list[list[Order]], placement: Placement, witness: Any, at_once: int) -> str | None:
        """Returns Ray's reason, if it ended the round early."""
        try:
            for outcome in _run(groups, self._briefing, placement, witness, at_once):
                if isinstance(outcome, ShardError):
                    self.unreadable[outcome.source] = outcome
                elif isinstance(outcome, TunedPathError):
                    self._give_up_tuning(outcome.reason)
                    return outcome.reason
                elif isinstance(outcome, RecamError):
                    raise outcome
                else:
                    self._note(outcome, placement)
        except RayError as error:
            log.debug("%s", error)
            return last_line(error)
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
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_task_retries has no other way in yet
    dataset = ray.data.from_items(
        [{"orders": pickle.dumps(group)} for group in groups], override_num_blocks=len(groups)
    )
    context = dataset.context  # a copy, so that a caller's own datasets never drop blocks
    cluster.quieten(dataset, briefing.hardware.verbose)
    context.execution_no_progress_timeout_s = -1  # a slice on a CPU, or the wait for a GPU node, can take hours
    context.max_errored_blocks = _LOSSES_PER_WORKER * placement.workers  # a block is a group of orders, never a row
    # Of a fixed size: work starts with the first actor, and those that wait make the autoscaler add nodes.
    pool = ray.data.ActorPoolStrategy(
        size=placement.workers,
        max_concurrent_calls_per_actor=at_once,
        max_tasks_in_flight_per_actor=at_once,
        enable_true_multi_threading=True,
    )
    outcomes = dataset.map_batches(
        TrialActor if briefing.trial else ScoreActor,
        fn_constructor_args=(briefing, placement, witness),
        batch_size=1,
        compute=pool,
        num_cpus=placement.threads,
        num_gpus=int(placement.use_gpu),
        max_task_retries=0,
    )
    # Without prefetching, which would hold each outcome back until the next.
    for batch in outcomes.iter_batches(batch_size=None, prefetch_batches=0):
        yield from map(pickle.loads, batch["outcome"])

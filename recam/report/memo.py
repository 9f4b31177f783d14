"""Remember what a report has read from the rows and the records, so that the next report reads only what is new."""

from contextlib import suppress
from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import RESULTS_FORMAT_VERSION, Stored
from recam.outputs.copies import REPORT_MEMO
from recam.outputs.history import latest_records
from recam.outputs.runs import FinishedRun
from recam.storage import files
from recam.storage.documents import document_bytes, read_document

MOST_MISTAKES = 100
MOST_REJECTIONS = 50
MOST_RUNS = 60


class Memo(Stored):
    """A `Memo` caches the mistakes, rejected rows and run records that a report shows.

    It cannot go stale, since it is read from files that never change. If it is lost, they are read again.
    """

    newest_format = RESULTS_FORMAT_VERSION
    mistakes: list[dict[str, Any]]
    rejections: dict[str, list[dict[str, Any]]]  # by part
    records: dict[str, dict[str, Any]]  # by file name


def gather(run: FinishedRun, remembers: bool) -> Memo:
    """Collect and return the most confident mistakes, rejected rows and run records that a run's HTML report shows.

    With `remembers`, it starts from what the last report cached in the results folder, and then rewrites that cache.
    """
    known, uri = Memo(mistakes=[], rejections={}, records={}), files.join(run.folder, REPORT_MEMO)
    with suppress(UsageError):
        if remembers and (stored := read_document(uri, Memo)):
            known = Memo.model_validate(stored)
    rejections: dict[str, list[dict[str, Any]]] = {}
    for part in run.parts_with_rejections():
        if sum(map(len, rejections.values())) >= MOST_REJECTIONS:
            break
        rejections[part.name] = known.rejections.get(part.name) or [
            {
                "source": rejection.source,
                "row": rejection.row,
                "gap_number": rejection.gap_number,
                "reason": rejection.reason,
                "excerpt": rejection.excerpt,
            }
            for rejection in run.read(part, ()).footer.rejections[:MOST_REJECTIONS]
        ]
    mistakes = run.surest_mistakes(MOST_MISTAKES, known=known.mistakes)
    memo = Memo(mistakes=mistakes, rejections=rejections, records=latest_records(run.folder, MOST_RUNS, known.records))
    if remembers:
        files.write(uri, document_bytes({"format_version": RESULTS_FORMAT_VERSION, **dict(memo)}))
    return memo

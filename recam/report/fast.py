"""Put into words what --fast did in a run, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

from recam.core.agreement import fewest_corpus_rows
from recam.report.terminal import interval, percent


def fast_sentences(fast: Mapping[str, Any]) -> list[str]:
    """Return sentences that tell the user how --fast did in a run, from the key `fast` of metrics.json.

    They give the promised and the measured agreement with exact scoring and the work that was saved, or say why every
    row was scored exactly.
    """
    promise, rows = f"{100 * fast['promised']:g}%", f"{fast['rows']:,}"
    sentences = []
    if refuted := fast["refuted"]:
        sentences.append(f"An audit refuted thresholds for {promise} before they were used: {_agreement(refuted)}.")
    if not (audit := fast["audit"]):
        reasons = {
            "too_few_rows": f"they are too few to promise {promise} agreement. "
            f"It learns from {fewest_corpus_rows(fast['promised']):,} usable rows or more",
            "no_saving": f"no cheaper step kept {promise} agreement and saved work",
            "sample_lost": "its workers could not read the sample",
        }
        return [*sentences, f"--fast read all {rows} rows exactly, since {reasons[fast['status']]}."]
    origin = "new thresholds" if fast["status"] == "learnt" else "the earlier thresholds"
    sentences += [
        f"--fast read {rows} rows under {origin}, which promise {promise} agreement and come from "
        f"{fast['learnt_on']:,} sample rows.",
        f"In the audit, {_agreement(audit)}.",
        f"A row takes {audit['work']:.0%} of the exact pass's tokens times layers. "
        f"With its {fast['sampled']:,} sample rows, this run took {fast['work']:.0%}.",
    ]
    if audit["cost"] != audit["work"]:
        sentences.append(f"A token in int8 costs about half as much, so a row costs about {audit['cost']:.0%}.")
    return sentences


def _agreement(audit: Mapping[str, Any]) -> str:
    share = f"{percent(audit['agreement'])} of {audit['rows']:,} rows"
    return f"{share} got the exact pass's answer (95% interval {interval(audit['ci95'])})"

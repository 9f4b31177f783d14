"""What --fast did in a run, in words for the terminal, the log and the report."""

from collections.abc import Mapping
from typing import Any

from recam.report.terminal import interval, percent


def fast_sentences(fast: Mapping[str, Any]) -> list[str]:
    """Describe the key `fast` of metrics.json."""
    promise, rows = f"{100 * fast['promised']:g}%", f"{fast['rows']:,}"
    sentences = []
    if refuted := fast["refuted"]:
        sentences.append(f"An audit refuted thresholds for {promise} before they were used: {_agreement(refuted)}.")
    if fast["status"] == "too_few_rows":
        return [*sentences, f"--fast read all {rows} rows exactly: they are too few to promise {promise} agreement."]
    if fast["status"] == "no_saving":
        return [*sentences, f"--fast read all {rows} rows exactly: no cheaper step kept {promise} and saved work."]
    audit = fast["audit"]
    in_int8 = f", or {audit['cost']:.0%} if those in int8 count half" if audit["cost"] != audit["work"] else ""
    origin = "new thresholds" if fast["status"] == "learnt" else "the earlier thresholds"
    return [
        *sentences,
        f"--fast read {rows} rows under {origin}, learnt on {fast['learnt_on']:,} rows to agree on {promise}.",
        f"In the audit, {_agreement(audit)}.",
        f"A row takes {audit['work']:.0%} of the exact pass's tokens times layers{in_int8}.",
        f"With this run's {fast['sampled']:,} sample rows, it took {fast['work']:.0%}.",
    ]


def _agreement(audit: Mapping[str, Any]) -> str:
    share = f"{percent(audit['agreement'])} of {audit['rows']:,} rows"
    return f"{share} got the exact pass's answer (95% interval {interval(audit['ci95'])})"

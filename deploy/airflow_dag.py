"""recam's nightly job as a DAG for Airflow 3. It retries a crash, skips a night without input, and fails on a gate.

Airflow's workers need the commands `ray` and `recam` on their PATH, the cluster's RAY_API_SERVER_ADDRESS and
RAY_AUTH_TOKEN, and the right to read OUTPUT.
"""

import json
import subprocess
import time
from datetime import UTC, datetime, timedelta

from airflow.sdk import dag, task
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

INPUT = "s3://bucket/articles"
OUTPUT = "s3://bucket/results"
FLAGS = ["--system", "s3://bucket/cascade", "--max-drop", "5%", "--deadline", "20h"]

_WRONG_INPUT, _FAILED_GATE, _NO_INPUT = 2, 3, 4
_CLOCK_SKEW = 5  # in seconds, between Airflow's worker and the cluster's head


def _is_running() -> bool:
    status = subprocess.run(["recam", "status", OUTPUT, "--json"], stdout=subprocess.PIPE)
    return bool(json.loads(status.stdout).get("running"))


@task(retries=3, retry_delay=timedelta(minutes=5))
def score() -> None:
    """Run the job, and end as its record says. A second try goes on from the first one's work."""
    started = time.monotonic()
    subprocess.run(
        ["ray", "job", "submit", "--", "python", "-m", "recam", "nightly", INPUT, "--output", OUTPUT, *FLAGS]
    )
    while _is_running():  # as after a lost connection
        time.sleep(60)
    # `ray job submit` hides the job's exit code. With this age, an earlier night's record does not count.
    age = f"{time.monotonic() - started + _CLOCK_SKEW:.0f}s"
    check = subprocess.run(["recam", "status", OUTPUT, "--check", "--max-age", age], stderr=subprocess.PIPE, text=True)
    if check.returncode == _NO_INPUT:
        raise AirflowSkipException(check.stderr)
    if check.returncode in (_WRONG_INPUT, _FAILED_GATE):
        raise AirflowFailException(check.stderr)
    if check.returncode:
        raise RuntimeError(check.stderr)


@dag(schedule="0 2 * * *", start_date=datetime(2026, 1, 1, tzinfo=UTC), catchup=False, max_active_runs=1)
def recam_nightly() -> None:
    score()


recam_nightly()

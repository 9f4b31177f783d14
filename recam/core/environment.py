"""What this process runs with."""

import json
import os
import platform
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec

VERSION = "0.3.0"
NO_METADATA = "AWS_EC2_METADATA_DISABLED"  # off a cluster, the AWS clients must not probe EC2's metadata address


@cache
def library_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("ray", "torch", "transformers", "pyarrow") if find_spec(name)}
    return {"recam": VERSION, "python": platform.python_version(), **libraries}


def submission_id() -> str | None:
    """Of the Ray job that this process is the entrypoint of."""
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata", {}).get("job_submission_id")


def is_local() -> bool:
    """Whether the job starts its own Ray. `ray job submit` sets RAY_ADDRESS."""
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not connected and os.environ.get("RAY_ADDRESS", "") in ("", "local")

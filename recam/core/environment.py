"""Tell which versions this process runs with, and whether it runs on a Ray cluster."""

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
    """Return the submission id of the Ray job whose entrypoint this process is, or None if it is no such job."""
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata", {}).get("job_submission_id")


def is_local() -> bool:
    """Return whether the job must start its own Ray, having neither a connection nor a cluster's address.

    `ray job submit` sets RAY_ADDRESS.
    """
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not connected and os.environ.get("RAY_ADDRESS", "") in ("", "local")

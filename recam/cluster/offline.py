"""These settings keep a Ray that recam starts from contacting anything beyond this machine."""

import os
import secrets
import site
import socket
from pathlib import Path

from recam.core.environment import NO_METADATA

WORKER_ENVIRONMENT = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def offline_variables(home: Path) -> dict[str, str]:
    """Return the environment variables that keep a local Ray from contacting anything beyond this machine.

    It also writes a Ray config file into `home`, which Ray's processes must get as their HOME.
    """
    # Without this file in its home, Ray asks the cloud providers' metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system: listen on loopback, and ask no DNS server
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", secrets.token_hex(32)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTHONUSERBASE": site.getuserbase(),
        NO_METADATA: os.environ.get(NO_METADATA, "true"),
        **WORKER_ENVIRONMENT,
    }

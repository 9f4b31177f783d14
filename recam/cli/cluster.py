"""Define the command that starts a cluster on this machine."""

import shlex
import signal
import sys
from contextlib import suppress
from typing import Annotated, Any

from recam.cli.command import command
from recam.core.errors import RecamError
from recam.core.flags import Flag, Positive


@command(lambda _: None, omit="json")
def cluster(
    port: Annotated[Positive, Flag("The port of Ray's dashboard and jobs API.", "N")] = 8265,
    s3_port: Annotated[Positive, Flag("The S3 server's port.", "N")] = 8333,
    verbose: Annotated[bool, Flag("Show what Ray prints.")] = False,
) -> dict[str, Any]:
    """Run a Ray head and an S3 server on loopback until Ctrl-C, and print what to export for them.

    Example: recam cluster > cluster.env
    """
    from recam.cluster.laptop import laptop_cluster
    from recam.storage.local_s3 import BUCKET

    signal.signal(signal.SIGHUP, signal.default_int_handler)  # a closed terminal ends Ray too
    with suppress(KeyboardInterrupt), laptop_cluster(port, s3_port, verbose) as (variables, head):
        exports = (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
        print(*exports, sep="\n", file=sys.__stdout__, flush=True)  # `sys.stdout` is stderr while a command runs
        print(f"The cluster is up. Ctrl-C ends it, and all in s3://{BUCKET} is then lost.", file=sys.stderr, flush=True)
        head.wait()
        raise RecamError("Ray's head has ended. Run the command again with --verbose to see why.")
    return {}

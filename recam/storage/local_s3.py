"""Run an S3 server on loopback, for trying recam without a cloud. It is moto's, and keeps its objects in memory."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3

from recam.core.errors import UsageError

BUCKET = "bucket"
_REGION, _KEY = "us-east-1", "local"  # the server takes any key


@contextmanager
def local_s3(port: int) -> Iterator[dict[str, str]]:
    """Run a local S3 server with one empty bucket during the block, and yield the AWS variables that reach it."""
    try:
        from moto.server import create_backend_app
        from werkzeug.serving import make_server
        from werkzeug.wrappers import Response
    except ImportError:
        raise UsageError("A local S3 server needs moto. Install recam's extra 'local'.") from None

    app, one_at_a_time = create_backend_app("s3"), threading.Lock()

    def serve(environment: Any, start_response: Any) -> Any:
        with one_at_a_time:  # moto's conditional writes are not atomic
            response = Response.from_app(app, environment, buffered=True)
        return response(environment, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", port, serve, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        endpoint = f"http://127.0.0.1:{server.port}"
        boto3.Session(_KEY, _KEY, region_name=_REGION).client("s3", endpoint_url=endpoint).create_bucket(Bucket=BUCKET)
        keys = {"AWS_ACCESS_KEY_ID": _KEY, "AWS_SECRET_ACCESS_KEY": _KEY}
        yield {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": _REGION, **keys}
    finally:
        server.shutdown()

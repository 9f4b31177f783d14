"""moto on loopback, which a test can take away or make answer with errors."""

import logging
import threading
from contextlib import contextmanager

from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response


def error(status, code, message=""):
    return Response(f"<Error><Code>{code}</Code><Message>{message}</Message></Error>", status)


class S3Server:
    def __init__(self, port):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._port, self._moto, self._lock = port, create_backend_app("s3"), threading.Lock()
        self._intercept = lambda request, answer: answer()

    def start(self):
        self._server = make_server("127.0.0.1", self._port, self._serve, threaded=True)
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True)
        self._thread.start()

    def stop(self):
        self._server.shutdown()
        self._thread.join()

    @contextmanager
    def intercepting(self, intercept):
        """`intercept(request, answer)` gives the response, and `answer()` is moto's."""
        usual, self._intercept = self._intercept, intercept
        try:
            yield
        finally:
            self._intercept = usual

    def _serve(self, environment, start_response):
        def answer():
            with self._lock:  # moto's conditional writes are not atomic
                return Response.from_app(self._moto, environment, buffered=True)

        return self._intercept(Request(environment, shallow=True), answer)(environment, start_response)

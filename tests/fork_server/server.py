"""Starts Ray's workers as forks of a process that has imported the libraries, which takes each some seconds less.

They are processes of their own all the same, with the arguments, variables and path that Ray gave them. A job that
ships recam imports that copy. A test that sets its own PYTHONPATH gets workers that start as usual.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

LIBRARIES = (
    *("boto3", "pyarrow.parquet", "ray.data", "ray.train.torch", "ray.util.queue", "torch.optim"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("auto", "bert", "pegasus", "roberta")),
    *("transformers.models.auto.tokenization_auto", "pydantic.v1", "ray.dag", "ray.util.serialization_addons"),
    *("recam.scoring.pool", "recam.scoring.shard_tasks", "recam.systems.mlm", "recam.training.worker"),
)


def next_worker(address):
    """Returns only in a fork, with its connection. The server ends when its stdin does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print(flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    os._exit(0)


def forget_recam_if_shipped():
    found = PathFinder.find_spec("recam")
    if found and found.origin != sys.modules["recam"].__file__:
        for name in [name for name in sys.modules if name.partition(".")[0] == "recam"]:
            del sys.modules[name]


def become_worker(connection):
    os.setsid()
    for number, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    start = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(start["environment"])
    os.chdir(start["folder"])
    sys.argv, sys.path[:] = start["argv"], [str(Path(start["argv"][0]).parent), *start["path"]]
    forget_recam_if_shipped()
    # Ray may kill the process that it started, and means this one.
    threading.Thread(target=lambda: connection.recv(1) or os.kill(os.getpid(), signal.SIGKILL), daemon=True).start()
    connection.set_inheritable(True)  # setup_worker.py ends in an exec
    with suppress(SystemExit):
        runpy.run_path(sys.argv[0], run_name="__main__")
    sys.stdout.flush()
    os._exit(0)  # tidying up would touch, and so copy, all the memory that it shares with the server


if __name__ == "__main__":
    gc.disable()
    for library in LIBRARIES:
        import_module(library)
    gc.freeze()
    gc.enable()
    become_worker(next_worker(os.environ["FORK_SERVER"]))

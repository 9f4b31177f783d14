"""Hands a Ray worker's start to the fork server, and stands in for it until it ends. See server.py."""

import json
import os
import socket
import sys
from pathlib import Path

if sys.argv[0].endswith(("/setup_worker.py", "/default_worker.py")):
    with socket.socket(socket.AF_UNIX) as server:
        if server.connect_ex(os.environ.get("FORK_SERVER", "/")) == 0:
            socket.send_fds(server, [b"\n"], [0, 1, 2])
            start = {
                "argv": sys.argv,
                "path": sys.path,
                "environment": dict(os.environ),
                "folder": str(Path.cwd()),
            }
            server.sendall(json.dumps(start).encode() + b"\n")
            server.recv(1)
            os._exit(0)

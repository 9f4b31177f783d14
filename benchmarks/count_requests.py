"""Run a recam command, and write the number of its driver's S3 requests to a file. The lease's do not count.

python -m benchmarks.count_requests FILE COMMAND FLAGS...
"""

import json
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

from recam.cli import main
from recam.storage import s3


def count_requests(counts: Path) -> None:
    request, sent = s3.request, []

    def counted(uri: str, send: Any) -> Any:
        if not uri.endswith("/lease.json"):
            sent.append(uri)
        return request(uri, send)

    try:
        with patch.object(s3, "request", counted):
            main()
    finally:
        counts.write_text(json.dumps({"requests": len(sent)}))


if __name__ == "__main__":
    count_requests(Path(sys.argv.pop(1)))

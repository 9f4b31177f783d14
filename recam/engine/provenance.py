"""What a result was made with."""

import platform
from importlib.metadata import version

import recam


def library_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("ray", "torch", "transformers", "pyarrow")}
    return {"recam": recam.__version__, "python": platform.python_version(), **libraries}

"""What a result was made with."""

import platform
from importlib.metadata import version
from importlib.util import find_spec

import recam


def library_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("ray", "torch", "transformers", "pyarrow") if find_spec(name)}
    return {"recam": recam.__version__, "python": platform.python_version(), **libraries}

"""This module describes one state of a table, and holds what the readers of all table formats share."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from recam.core.errors import RecamError, UsageError, first_line
from recam.storage import files
from recam.storage.files import File

_OF_A_TABLE = re.compile(r".*\.parquet|metadata/.*|(.*/)?deletion_vector_[^/]*")
_OWN_FILES = {
    "delta": _OF_A_TABLE,
    "iceberg": _OF_A_TABLE,
    "datasets": re.compile(r"[^/]*\.arrow|(state|dataset_info)\.json"),
}


@dataclass(frozen=True)
class Snapshot:
    """A `Snapshot` is one version of a table, with the data files that are live in it."""

    folder: str
    format: str
    version: str | None  # as the table's own tools name it
    live: frozenset[str]  # the URIs of its data files

    @classmethod
    def of(cls, folder: str, format: str, version: object, paths: Iterable[str]) -> "Snapshot":
        """Build the snapshot of one version of a table, from the paths of the live data files in its log.

        Raise UsageError if a file lies outside the table's folder.
        """
        uris, home = frozenset(map(as_uri, paths)), as_uri(folder)
        # Nothing would tell that the table has removed such a file, so its results would stay for ever.
        outside = [uri for uri in uris if not uri.startswith(f"{home}/")]
        if outside:
            feature = f"data files outside its folder, such as {min(outside)}"
            refuse(folder, feature, "Copy its rows into a table of its own")
        live = frozenset(files.join(folder, files.relative(uri, home)).removeprefix("./") for uri in uris)
        return cls(folder, format, None if version is None else str(version), live)

    def holds(self, uri: str) -> bool:
        """Return whether `uri` is one of the table's files, live or not, and not a stray file in its folder."""
        is_inside = self.folder == "." or uri.startswith(f"{self.folder}/")
        return is_inside and bool(_OWN_FILES[self.format].fullmatch(files.relative(uri, self.folder)))

    def describe(self) -> dict[str, Any]:
        return {"table": self.folder, "format": self.format, "snapshot": self.version}


@dataclass(frozen=True)
class TableInput:
    """A `TableInput` is the part of a table that one input asks for, such as a partition."""

    snapshot: Snapshot
    is_wanted: Callable[[str], bool]

    def covers(self, uri: str) -> bool:
        """Return whether `uri` is a file of the table, live or not, in the part that the input asks for."""
        return self.snapshot.holds(uri) and self.is_wanted(uri)

    def live_files(self, listed: Iterable[File]) -> list[File]:
        """Return those live data files of a table that the input asks for, with their sizes and versions.

        A file that is newer than the listing `listed` is looked up, and a missing one raises UsageError.
        """
        wanted = set(filter(self.is_wanted, self.snapshot.live))
        found = {file.uri: file for file in listed if file.uri in wanted}
        later = sorted(wanted - found.keys())
        for uri, file in zip(later, files.in_parallel(files.stat, later), strict=True):
            if not file:
                raise UsageError(f"The table {self.snapshot.folder} has lost its file {uri}. Restore or repair it.")
            found[uri] = file
        return list(found.values())


def as_uri(path: str) -> str:
    """Return a path from a table's log as an s3:// URI or an absolute path."""
    path = re.sub("^s3[an]://", files.S3, re.sub("^file:(//)?", "", path)).rstrip("/")
    return path if "://" in path else os.path.realpath(path)


def refuse(table: str, feature: str, remedy: str) -> NoReturn:
    raise UsageError(f"The table {table} has {feature}, which recam cannot honour. {remedy}.")


@contextmanager
def reading_log(table: str, extra: str) -> Iterator[None]:
    """Turn the errors of a table format's library into recam's. `extra` is recam's extra that installs the library."""
    try:
        yield
    except RecamError:
        raise
    except ImportError as error:
        raise UsageError(f"Reading the table {table} needs {error.name}. Install recam's extra '{extra}'.") from None
    except Exception as error:  # the libraries' errors share no base class
        raise RecamError(f"The log of the table {table} cannot be read: {first_line(error)}.") from error

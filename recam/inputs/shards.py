"""This module lists the files that the INPUT arguments stand for."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from recam.core.errors import ForeignFolder, NoInput, UsageError
from recam.core.formats import RowFormat
from recam.core.records import group_by
from recam.inputs.readers import KNOWN_TYPES, is_readable, type_and_codec
from recam.inputs.tables import delta_table_around, snapshots_of
from recam.inputs.tables.iceberg import METADATA, is_iceberg_name, read_iceberg
from recam.inputs.tables.snapshot import Snapshot, TableInput
from recam.storage import files, swap
from recam.storage.files import File

_WILDCARD = re.compile(r"[*?\[]")
_NAMED_FILES = 5
_WORK_FOLDERS = {"_temporary", "_delta_log", "_spark_metadata", "_change_data"}  # of Spark

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputFolder:
    """An `OutputFolder` is a folder that the job writes, and so is left out of an input that contains it."""

    folder: str
    own_files: str  # a regular expression for the paths that the job writes in it


@dataclass(frozen=True)
class Listing:
    """A `Listing` holds the shards that some inputs stand for, and the tables that they were found in."""

    shards: list[File]  # sorted by URI
    broken_links: list[str]  # more shards may lie behind them
    most_rows: dict[str, int] = field(default_factory=dict)  # of each shard of a sample, by its URI
    tables: Sequence[TableInput] = ()

    def is_removed(self, uri: str) -> bool:
        """Return whether `uri` is a data file that an input table, such as a Delta table, no longer has.

        Only the part of the table that the inputs ask for counts.
        """
        return any(table.covers(uri) and uri not in table.snapshot.live for table in self.tables)


def list_shards(inputs: Iterable[str], *outputs: OutputFolder, form: RowFormat | None = None) -> list[File]:
    """Return the data files that the input paths, globs and tables stand for.

    Raise NoInput if the inputs are tables without rows.
    """
    listing = list_inputs(inputs, *outputs, form=form)
    if listing.tables and not listing.shards:
        raise NoInput(f"There is no input in the table {listing.tables[0].snapshot.folder}: it has no rows there.")
    return listing.shards


def list_inputs(inputs: Iterable[str], *outputs: OutputFolder, form: RowFormat | None = None) -> Listing:
    """Expand the input paths, globs and tables into a listing of readable data files, each listed once.

    The listing also has the tables and the broken links that were found, and leaves out the output folders. An input
    without such a file raises an error, unless it is a table.
    """
    form = form or RowFormat()
    shards: dict[str, File] = {}
    broken_links: list[str] = []
    tables: list[TableInput] = []
    snapshots: dict[str, Snapshot] = {}  # so that several inputs read a table at one snapshot
    for location in inputs:
        normalized = normalize_input(location)
        expanded = _expand(normalized, form, snapshots)
        found = [file for file in expanded.shards if not _is_output(file.uri, outputs, form)]
        if expanded.shards and not found:
            raise UsageError(f"{location} lies in the output folder, which is not read. Choose another --output.")
        readable = {file.uri: file for file in found if is_readable(file.uri, form)}
        unread = [file.uri for file in found if file.uri not in readable]
        if not (readable or expanded.tables):
            if not (found or expanded.broken_links) and _awaits_input(normalized):
                raise NoInput(f"There is no input at {location}: the place is right, but it holds no file yet.")
            cause = f"{unread[0]} {_why_unread(unread[0])}" if unread else "check the path"
            raise UsageError(f"No file of a known type ({KNOWN_TYPES}) at {location}: {cause}.")
        _warn_of_unread(unread, expanded.broken_links)
        shards |= readable
        broken_links += expanded.broken_links
        tables += expanded.tables
    return Listing([shards[uri] for uri in _one_path_each(sorted(shards))], broken_links, tables=tables)


def normalize_input(location: str) -> str:
    """Return the canonical spelling of an INPUT, which is a path, a URI, or a table's name in a catalog."""
    return location if is_iceberg_name(location) else files.normalize(location)


def _warn_of_unread(unread: Sequence[str], broken_links: Sequence[str]) -> None:
    for reason, uris in group_by(unread, _why_unread).items():
        more = f" and {len(uris) - _NAMED_FILES:,} more" if len(uris) > _NAMED_FILES else ""
        log.warning("Not read, since it %s: %s%s", reason, ", ".join(uris[:_NAMED_FILES]), more)
    for link in broken_links:
        log.warning("Not read, since it is a link to nothing: %s", link)


def _why_unread(uri: str) -> str:
    file_type, _ = type_and_codec(uri, RowFormat())
    return "is of another type" if file_type else "has no extension (--file-type names its type)"


def _is_output(uri: str, outputs: Sequence[OutputFolder], form: RowFormat) -> bool:
    """Return whether a file lies in an output folder, and raise ForeignFolder if it is a user's shard there."""
    if outputs and not files.is_s3(uri):
        uri = files.normalize(uri)  # a link may lead into an output
    enclosing = [output for output in outputs if uri.startswith(f"{output.folder}/")]
    if not enclosing:
        return False
    is_written_by_job = any(re.fullmatch(output.own_files, files.relative(uri, output.folder)) for output in enclosing)
    if is_readable(uri, form) and not is_written_by_job:
        raise ForeignFolder(f"{enclosing[0].folder} holds an input, {uri}. Move that away, or choose another output.")
    return True


def _one_path_each(uris: list[str]) -> list[str]:
    """Return one path for each file, sorted. A file's real path goes before a link, which may point elsewhere later."""
    chosen = []
    for paths in group_by(uris, files.identity).values():
        if len(paths) == 1:
            chosen.append(paths[0])
        else:
            chosen.append(next((uri for uri in paths if files.normalize(uri) == uri), paths[0]))
    return sorted(chosen)


@dataclass(frozen=True)
class _Glob:
    """A `_Glob` is an input as the folder to walk, and a pattern for each level below it. A plain folder has `**`."""

    root: str
    pattern: list[str]

    @classmethod
    def parse(cls, location: str, first_wildcard: int) -> "_Glob":
        fixed, slash, _ = location[:first_wildcard].rpartition("/")
        return cls(fixed or slash or ".", location[len(fixed + slash) :].split("/"))

    def names_of(self, uri: str) -> tuple[str, ...]:
        """Return the names of the folders and the file that lead from the root to `uri`."""
        return PurePosixPath(uri).relative_to(self.root).parts

    def selects(self, uri: str) -> bool:
        """Return whether a file matches the pattern and is not hidden."""
        if not PurePosixPath(uri).is_relative_to(self.root):  # another partition of a table
            return False
        names = self.names_of(uri)
        return not _is_hidden(names) and _matches(names, self.pattern)

    def may_select_below(self, folder: str) -> bool:
        """Return whether the glob could match a file inside `folder`, a folder or link below the glob's root."""
        names = self.names_of(folder)
        leading = self.pattern[: len(names)]
        return not _is_hidden(names) and ("**" in leading or _matches(names, leading))

    def reaches_table(self, folder: str) -> bool:
        """Return whether the pattern would match the Parquet files of a table in `folder`, if it had any."""
        file_type, _ = type_and_codec(self.pattern[-1], RowFormat())
        if file_type not in ("", "*", "parquet"):
            return False
        is_below_root = folder != self.root and PurePosixPath(folder).is_relative_to(self.root)
        return not is_below_root or self.may_select_below(folder)

    def skips_only_for_underscore(self, uri: str, form: RowFormat) -> bool:
        """Return whether a file would be read if no name in its path began with an underscore, and is not Spark's."""
        if "/_" not in f"/{uri}" or not is_readable(uri, form):
            return False
        names = self.names_of(uri)
        if not names or not _is_hidden(names) or not _WORK_FOLDERS.isdisjoint(names):
            return False
        without_underscores = tuple(name.lstrip("_") or name for name in names)
        return not _is_hidden(without_underscores) and _matches(without_underscores, self.pattern)


def _expand(location: str, form: RowFormat, snapshots: dict[str, Snapshot]) -> Listing:
    """Expand one input path, glob or table into a listing of its files, of whatever type.

    Of a table only the live files are listed, and its snapshot is added to `snapshots`.
    """
    if is_iceberg_name(location) or (location.endswith(METADATA) and "/metadata/" in location and files.stat(location)):
        snapshot = read_iceberg(location, form)
        table = TableInput(snapshots.setdefault(snapshot.folder, snapshot), lambda _: True)
        return Listing(table.live_files(files.walk(snapshot.folder)), [], tables=[table])
    if file := files.stat(location):
        folder = location.rpartition("/")[0] or "."
        # A shell may have expanded a glob over shards that were half replaced.
        if not files.is_s3(location) and swap.finish_interrupted(folder, swap.SUCCESS):
            raise UsageError(f"The files in {folder} were half replaced, and now are whole. Run the command again.")
        return _list_named_file(file, form, snapshots)

    # A folder may really be called "run[1]", so the literal name goes first.
    glob = _Glob(location, ["**"])
    found = files.walk(glob.root)
    if not found and (wildcard := _WILDCARD.search(location)):
        glob = _Glob.parse(location, wildcard.start())
        found = files.walk(glob.root)
    if _finish_swaps(found):
        return _expand(location, form, snapshots)

    tables = [
        TableInput(snapshots.setdefault(snapshot.folder, snapshot), glob.selects)
        for snapshot in snapshots_of(glob.root, [file.uri for file in found], glob.selects, glob.reaches_table, form)
    ]
    shards = [file for table in tables for file in table.live_files(found)]
    for file in _outside_tables(found, tables):
        if glob.skips_only_for_underscore(file.uri, form):
            log.warning("Not read, since a name in its path begins with an underscore: %s", file.uri)
        if glob.selects(file.uri):
            shards.append(file)
    return Listing(shards, list(filter(glob.may_select_below, files.broken_links(glob.root))), tables=tables)


def _finish_swaps(found: Sequence[File]) -> bool:
    """Finish each interrupted replacement of a folder's shards whose plan of file moves is among `found`.

    Return whether that changed any folder. Until then, such a folder holds neither its old shards nor its new ones.
    """
    folders = [file.uri.removesuffix(f"/{swap.PLAN}") for file in found if file.uri.endswith(f"/{swap.PLAN}")]
    settled = [swap.finish_interrupted(folder, swap.SUCCESS) for folder in folders]
    return any(settled)


def _outside_tables(found: Sequence[File], tables: Sequence[TableInput]) -> list[File]:
    """Return the files that belong to none of the tables."""
    # `save_to_disk` writes this beside the folders of a dataset's splits.
    beside_tables = {files.join(table.snapshot.folder.rpartition("/")[0], "dataset_dict.json") for table in tables}
    return [
        file
        for file in found
        if file.uri not in beside_tables and not any(table.snapshot.holds(file.uri) for table in tables)
    ]


def _list_named_file(file: File, form: RowFormat, snapshots: dict[str, Snapshot]) -> Listing:
    """Return a listing of one file that was named as an input, which is empty if its Delta table removed it.

    A shell expands table/*.parquet to such files too.
    """
    if files.is_s3(file.uri) or not file.uri.endswith(".parquet"):
        return Listing([file], [])
    known = next((snapshot for snapshot in snapshots.values() if snapshot.holds(file.uri)), None)
    snapshot = known or delta_table_around(file.uri.rpartition("/")[0] or ".", form)
    if not snapshot:
        return Listing([file], [])
    table = TableInput(snapshots.setdefault(snapshot.folder, snapshot), lambda uri: uri == file.uri)
    return Listing([file] if file.uri in snapshot.live else [], [], tables=[table])


def _awaits_input(location: str) -> bool:
    """Return whether a location without files is one where input may yet arrive, and so is no slip in the path.

    That is so if its folder exists, or if it looks like the next of some partitions such as dt=2026-03-01/.
    """
    if wildcard := _WILDCARD.search(location):
        location = location[: wildcard.start()].rpartition("/")[0] or "."
    if files.complete_name(f"{location}/") is not None:
        return True
    above, _, name = location.rpartition("/")
    if "=" not in name[1:]:
        return False
    value = name.partition("=")[2]
    if (sibling := files.complete_name(location.removesuffix(value))) is not None:
        return _shape(value) == _shape(sibling)
    return "=" in files.basename(above) and files.complete_name(f"{above}/") is None and _awaits_input(above)


def _shape(value: str) -> str:
    """Return a partition's value with 0 for each digit, so that two dates of one format are equal.

    A lone month or hour has the same shape with one digit as with two.
    """
    return "0" if value.isdecimal() and len(value) < 3 else re.sub(r"\d", "0", value)


def _is_hidden(names: tuple[str, ...]) -> bool:
    """Return whether Spark would pass a path over, as a marker, an unfinished task's file or a copy under way."""
    is_hidden = (name.startswith(".") or (name.startswith("_") and "=" not in name) for name in names)
    return any(is_hidden) or names[-1].endswith(("._COPYING_", "_$folder$"))


def _matches(names: tuple[str, ...], pattern: list[str]) -> bool:
    """Return whether a path's names match a pattern as in a shell. A folder that matches brings all that is in it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names)))
    return bool(names) and fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])

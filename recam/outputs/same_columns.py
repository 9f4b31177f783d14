"""Giving all slices the same columns, so that plain readers take them for one table."""

import logging
from collections import Counter

import pyarrow as pa

from recam.core.records import chunks
from recam.inputs.kept import InexactColumn, common_schema, with_text
from recam.outputs.inventory import Inventory
from recam.outputs.predictions import rewrite_with_columns
from recam.outputs.slices.columns import decode_kept
from recam.outputs.slices.names import Slices
from recam.storage import files, swap
from recam.storage.files import File

_MANY_SLICES = 100

log = logging.getLogger(__name__)


def with_same_columns(inventory: Inventory, slices: Slices, guard: swap.LeaseCheck) -> Slices:
    """The slices as they then are. No row changes, so each is rewritten in place, and a kill does no harm."""
    kinds = Counter(kind for shard in inventory.scored_shards(slices).values() for kind in shard.summary.total.kept)
    wanted = common_schema(decode_kept(kind) for kind, _ in kinds.most_common())
    while len(kinds) > 1:
        try:
            slices = _rewritten(inventory, slices, wanted, guard)
            _warn_of_text(list(map(decode_kept, kinds)), wanted)
            break
        except InexactColumn as column:
            wanted = with_text(wanted, column.args[0])
            slices = dict(zip(slices, files.in_parallel(_as_it_is_now, slices.values()), strict=True))
    return slices


def _rewritten(inventory: Inventory, slices: Slices, wanted: pa.Schema, guard: swap.LeaseCheck) -> Slices:
    def differs(kinds: tuple[str | None, ...]) -> bool:
        return any(kind is None or decode_kept(kind) != wanted for kind in kinds)

    def rewrite(file: File) -> File:
        rewrite_with_columns(file.uri, wanted)
        return _as_it_is_now(file)

    shards = [shard for shard in inventory.scored_shards(slices).values() if differs(shard.summary.total.kept)]
    unlike = [name for shard in shards for name, entry in shard.entries().items() if differs(entry.kept)]
    if len(unlike) > _MANY_SLICES:
        log.info("Giving %d files of results the columns of the others.", len(unlike))
    slices = dict(slices)
    for some in chunks(unlike, files.PARALLEL_REQUESTS):
        guard()
        slices.update(zip(some, files.in_parallel(rewrite, [slices[name] for name in some]), strict=True))
    return slices


def _warn_of_text(schemas: list[pa.Schema], wanted: pa.Schema) -> None:
    for name in (own.name for own in wanted if own.type == pa.string()):
        types = {str(schema.field(name).type) for schema in schemas if name in schema.names} - {"null"}
        if types - {"string"}:
            log.warning(
                "The shards give the column %r as %s, so all results now have it as text. For its type back, mend the "
                "input, run once with --keep-columns '' and then as before. No row is scored again.",
                *(name, " and ".join(sorted(types))),
            )


def _as_it_is_now(file: File) -> File:
    return files.stat(file.uri) or file

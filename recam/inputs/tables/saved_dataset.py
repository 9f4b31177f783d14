"""This module finds the data files in a folder that `save_to_disk` of Hugging Face's `datasets` has written."""

import json

from recam.core.errors import UsageError
from recam.core.formats import RowFormat
from recam.inputs.tables.snapshot import Snapshot
from recam.storage import files


def read_saved_dataset(folder: str, _form: RowFormat) -> Snapshot | None:
    """Return a snapshot of the data files that a saved Hugging Face dataset lists in its state.json.

    Return None if the folder is no such dataset.
    """
    if not files.stat(files.join(folder, "dataset_info.json")):
        return None
    state_file = files.join(folder, "state.json")
    try:
        state = json.loads(files.read(state_file))
        paths = [files.join(folder, file["filename"]) for file in state["_data_files"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{state_file} does not list a dataset's files. Save the dataset again.") from error
    return Snapshot.of(folder, "datasets", state.get("_fingerprint"), paths)

"""extended.tar.xz holds folders of results that the second release, commit b7f4eb6, wrote in format 1."""

from pathlib import Path

from recam.storage import files
from tests.stand_in import Corpus, rows

ARCHIVE = Path(__file__).with_name("extended.tar.xz")
BUCKET = "recam-format-1-extended"
SCENARIOS = ("hold", "columns", "vanished", "changed", "overwritten", "refused", "died-publishing", "died-scoring")
A, B, BAD = rows("a", 40), rows("b", 5), rows("bad", 6, label=1)
GATE = ("--min-accuracy", 0.5)


class StoredCorpus(Corpus):
    """A `StoredCorpus` is one scenario's folder in the archive's bucket.

    Its models are in the bucket too, so that their revisions are the same on every machine.
    """

    def __init__(self, scenario):
        super().__init__(f"s3://{BUCKET}/{scenario}", None)

    def model(self, name):
        folder = f"s3://{BUCKET}/models/{name}"
        if not files.stat(f"{folder}/config.json"):
            files.write(f"{folder}/config.json", f'{{"name": "{name}"}}'.encode())
        return folder

"""The two jobs, one after the other, on the bundled sample."""

from importlib.resources import files as package_files
from typing import Any

from recam.cluster import connection
from recam.core.errors import ForeignFolder
from recam.core.settings import PRESETS, Hardware, ModelChoices, Preset, Recipe, ScoreJob, TrainJob
from recam.outputs.locations import forbid_cloud_lookups, output_folder
from recam.scoring.job import score_as_step
from recam.storage import files, swap
from recam.training.job import train

SAMPLE_FILES = ("train.jsonl", "dev.jsonl")


def demo(location: str, hardware: Hardware) -> dict[str, Any]:
    forbid_cloud_lookups()
    output = output_folder(location)
    # Copied beside the results, where every worker can read them and users can see the format.
    sample = {
        files.join(output, "sample", name): (package_files("recam") / "sample" / name).read_bytes()
        for name in SAMPLE_FILES
    }
    swap.require_replaceable(output, _contents(output, sample), overwrite=True)
    for uri, content in sample.items():
        files.write(uri, content)
    train_rows, dev_rows = sample
    system = files.join(output, "system")
    recipe = Recipe(epochs=3, evaluations_per_epoch=1, holdout=0.15, top_layers=PRESETS[Preset.SMALL].top_layers)
    with connection.connected(hardware.verbose):
        training = train(
            TrainJob(
                "cascade",
                [train_rows],
                system,
                [dev_rows],
                ModelChoices(Preset.SMALL),
                recipe,
                hardware,
                overwrite=True,
            )
        )
        metrics = score_as_step(
            ScoreJob([dev_rows], files.join(output, "results"), [system], hardware=hardware, overwrite=True)
        )
    return {"training": training, "metrics": metrics}


def _contents(output: str, sample: dict[str, bytes]) -> swap.Conflicts:
    """The sample is written first, so it tells the demo's system and results from those of the user's own jobs."""
    present = {uri: files.read(uri) for uri in sample if files.stat(uri)}
    if others := [uri for uri, content in present.items() if content != sample[uri]]:
        return swap.Conflicts(others)
    for file in [] if present else files.matching(output, "(system|results)/.*"):
        raise ForeignFolder(f"{file.uri} was not written by the demo, and is in its way. Choose another --output.")
    return swap.Conflicts()

"""The two jobs, one after the other, on the bundled sample."""

from importlib.resources import files as package_files
from typing import Any

from recam.engine import cluster
from recam.engine.locations import forbid_cloud_lookups, output_folder
from recam.engine.score import score_as_step
from recam.engine.train import train
from recam.settings import PRESETS, Hardware, ModelChoices, Preset, Recipe, ScoreJob, TrainJob
from recam.store import files

SAMPLE_FILES = ("train.jsonl", "dev.jsonl")


def demo(location: str, hardware: Hardware) -> dict[str, Any]:
    forbid_cloud_lookups()
    output = output_folder(location)
    # Copied beside the results, where every worker can read them and users can see the format.
    train_rows, dev_rows = (files.join(output, "sample", name) for name in SAMPLE_FILES)
    for uri in (train_rows, dev_rows):
        files.write(uri, package_files("recam").joinpath("sample", files.basename(uri)).read_bytes())
    system = files.join(output, "system")
    recipe = Recipe(epochs=3, evaluations_per_epoch=1, holdout=0.15, top_layers=PRESETS[Preset.SMALL].top_layers)
    with cluster.connected(hardware.verbose):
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

"""The product on the bundled sample: training, and two nights of summarizing and scoring."""

from dataclasses import replace
from importlib.resources import files as package_files
from typing import Any

from recam.cluster.job_context import open_job
from recam.core.errors import ForeignFolder
from recam.core.flags import build
from recam.core.options import ExecutionOptions, ScoreOptions, TrainOptions
from recam.scoring.job import score_as_step
from recam.storage import files, swap
from recam.training.dispatch import train


def demo(location: str, execution: ExecutionOptions) -> dict[str, Any]:
    rows = {name: (package_files("recam") / f"sample/{name}.jsonl").read_bytes() for name in ("train", "dev")}
    lines = rows["dev"].splitlines(keepends=True)
    rows |= {"corpus/night-1": b"".join(lines[::2]), "corpus/night-2": b"".join(lines[1::2])}
    with open_job(location, execution) as context:
        # Copied beside the results, where every worker can read them and users can see the format.
        sample = {files.join(context.output, f"sample/{name}.jsonl"): content for name, content in rows.items()}
        swap.require_replaceable(context.output, _conflicts(context.output, sample), overwrite=True)
        train_rows, dev_rows, first, second = sample
        system, results, corpus = (files.join(context.output, name) for name in ("system", "results", "sample/corpus"))
        files.delete(second)
        for uri in (train_rows, dev_rows, first):
            files.write(uri, sample[uri])
        recipe: dict[str, Any] = {"loss": "options", "epochs": 2, "evaluations_per_epoch": 1, "holdout": 0.15}
        tuning = build(TrainOptions, execution, system="mlm", train=[train_rows], output=system, **recipe)
        night = build(ScoreOptions, execution, inputs=[corpus], output=results, system=[system], nightly=True)
        with context.connected():
            training = train(replace(tuning, dev=[dev_rows], preset="small", context="summary", overwrite=True))
            first_night = score_as_step(replace(night, overwrite=True, prune=True))  # it replaces an earlier demo's
            files.write(second, sample[second])
            metrics = score_as_step(night)
    del first_night["night"]  # it has nothing to compare with
    return {"training": training, "first_night": first_night, "metrics": metrics, "report": f"{results}/report.html"}


def _conflicts(output: str, sample: dict[str, bytes]) -> swap.Conflicts:
    """The sample is written first, so it tells the demo's system and results from those of the user's own jobs."""
    present = {uri: files.read(uri) for uri in sample if files.stat(uri)}
    for file in [] if present else files.matching(output, "(system|results)/.*"):
        raise ForeignFolder(f"{file.uri} was not written by the demo, and is in its way. Choose another --output.")
    return swap.Conflicts([uri for uri, content in present.items() if content != sample[uri]])

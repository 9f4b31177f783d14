"""Test what the options of `recam train` do, with the worker in this process."""

import json
import struct

import pytest
import torch
from safetensors.torch import load_file
from tensorboardX.proto.event_pb2 import Event

import recam as library
from recam.core.formats import Recipe
from recam.core.options import ModelChoices
from recam.core.presets import PRESETS
from recam.inference.choose import choose_system
from recam.outputs.trained import logged_steps
from recam.storage import files
from recam.systems import recipe_for
from tests.helpers import colour_rows, read_json, recam, write_rows

ON_RAY = pytest.mark.usefixtures("local_ray", "worker_in_process")


@pytest.fixture
def train(tmp_path, roberta):
    rows = write_rows(tmp_path / "Task_1.jsonl", colour_rows(40))
    flags = ("--train", rows, "--model", roberta, "--learning-rate", 3e-3, "--holdout", 0.3, "--batch-size", 4)
    return lambda output, *more, system="mlm": recam("train", system, "--output", output, *flags, *more)


def events(content):
    """Yield the events of a TensorBoard file, whose records are a length, a checksum, the event and a checksum."""
    while content:
        [length] = struct.unpack("Q", content[:8])
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


@ON_RAY
def test_the_folder_has_every_step_a_report_and_its_origin(train, folder, tmp_path, roberta):
    output = f"{folder}/out"
    finished = train(output, "--seed", 7, "--schedule", "linear")
    assert finished.out.endswith(f"Report: {output}/report.html\n"), finished.err
    record, steps = read_json(f"{output}/system.json"), logged_steps(output)
    assert record["inputs"] == {"train": [str(tmp_path / "Task_1.jsonl")], "dev": []} and record["recipe"]["seed"] == 7
    assert record["system"]["stages"][0]["model"]["name"] == str(roberta) and record["seconds"] > 0 and record["date"]
    assert [line["step"] for line in steps] == list(range(8)) and steps[-1]["learning_rate"] == pytest.approx(3e-3 / 7)
    assert all(line["examples_per_second"] > 0 for line in steps[1:])
    [board] = files.matching(f"{output}/logs", "events.*")
    values = [value for event in events(files.read(board.uri)) for value in event.summary.value]
    losses = [value.simple_value for value in values if value.tag == "mlm/loss"]
    assert losses == pytest.approx([line["loss"] for line in steps[1:]])
    page = files.read(f"{output}/report.html").decode()
    assert f"Step {record['stages'][0]['kept_step']} is kept" in page and page.count("<svg") == 4
    assert "shaded" not in page and "<rect" not in page
    assert train(output, "--overwrite", "--max-steps", 2).code == 0
    assert len(logged_steps(output)) == 3 and len(files.walk(f"{output}/logs")) == 2


@ON_RAY
def test_the_curves_mark_pretraining(train, tmp_path):
    assert train(tmp_path / "out", "--pretraining-epochs", 1).code == 0
    page = (tmp_path / "out/report.html").read_text()
    assert "The shaded steps, up to 7," in page and page.count('width="50.0%"') == page.count("<svg") == 4


@ON_RAY
def test_a_system_below_min_accuracy_replaces_nothing_and_is_not_trained_twice(train, tmp_path):
    output = tmp_path / "out"
    good = train(output, "--min-accuracy", "90%", "--json").json
    poor = ("--overwrite", "--learning-rate", 1e-9)
    for _ in range(2):
        failed = train(output, *poor, "--min-accuracy", "90%")
        assert failed.code == 3 and "below --min-accuracy 90.00%" in failed.err and "Held-out" in failed.out
        assert read_json(output / "system.json") == good and recam("status", output).code == 0
    taken = train(output, *poor)
    assert taken.code == 0 and "resuming after step 7" in taken.err and len(logged_steps(str(output))) == 8
    assert train(output, *poor[1:], "--min-accuracy", "90%").code == 3
    assert "no rows to judge by" in train(tmp_path / "b", "--holdout", 0, "--min-accuracy", 0.5).err


@ON_RAY
@pytest.mark.parametrize("system", ["mlm", "mlp"])
def test_a_finished_run_goes_on_for_more_epochs(train, tmp_path, system):
    output, slow = tmp_path / "out", ("--learning-rate", 2e-4, "--context", "none", "--json")
    first = train(output, *slow, "--epochs", 1, system=system).json
    lines, before = logged_steps(str(output)), {path.name: path.read_bytes() for path in output.glob("*.safetensors")}
    assert "--extend trains it on" in train(output, *slow, "--epochs", 3, system=system).err
    assert "seed was 0, is 1" in train(output, *slow, "--epochs", 3, "--extend", "--seed", 1, system=system).err
    longer = train(output, *slow, "--epochs", 3, "--extend", system=system)
    [before_stage], [stage] = first["stages"], longer.json["stages"]
    assert "going on after step 7" in longer.err and ": step 7 of" not in longer.err
    assert stage["evaluations"][: len(before_stage["evaluations"])] == before_stage["evaluations"]
    assert (
        stage["kept_step"] > 7
        and longer.json["extended"] == {"after": [[7]]}
        and longer.json["system"] == first["system"]
    )
    assert logged_steps(str(output))[:8] == lines and logged_steps(str(output))[-1]["step"] == 21
    assert stage["evaluations"][len(before_stage["evaluations"])]["held_out_loss"] < lines[-1]["held_out_loss"]
    assert any(path.read_bytes() != before[path.name] for path in output.glob("*.safetensors"))
    assert train(output, *slow, "--epochs", 3, "--extend", system=system).json == longer.json
    assert "epochs was 3, is 2" in train(output, *slow, "--epochs", 2, "--extend", system=system).err


@ON_RAY
def test_several_seeds_are_trained_and_compare_groups_their_runs(train, tmp_path, roberta):
    output, rows = tmp_path / "out", write_rows(tmp_path / "Task_2.jsonl", colour_rows(30, seed=1))
    assert "standard deviation" in train(output, "--seed", "1,2").out
    options = {"train": tmp_path / "Task_1.jsonl", "model": roberta, "holdout": 0.3, "batch_size": 4}
    assert list(library.train("mlm", output=output, seed=[2, 1], learning_rate=3e-3, **options)["seeds"]) == ["2", "1"]
    first, second = (load_file(output / f"seed-{seed}/model.safetensors") for seed in (1, 2))
    assert not all(torch.equal(first[name], second[name]) for name in first)
    train(tmp_path / "short", "--seed", 3, "--max-steps", 1)
    systems = {"plain": ("--model", roberta), "short": ("--system", tmp_path / "short")}
    systems |= {f"tuned-{seed}": ("--system", output / f"seed-{seed}") for seed in (1, 2)}
    for name, flags in systems.items():
        assert recam("score", rows, "--output", tmp_path / f"runs/{name}", *flags).code == 0
    runs = [tmp_path / f"runs/{name}" for name in systems]
    plain, short, tuned = recam("compare", *runs, "--json").json["systems"]
    assert (plain["name"], short["name"], tuned["name"], list(plain["subtasks"])) == (
        "plain",
        "short",
        "tuned-*",
        ["2"],
    )
    assert tuned["subtasks"]["3-1"].items() >= {"seeds": 2, "accuracy": 1, "deviation": 0, "significant": True}.items()
    assert list(recam("compare", *runs[2:], "--json").json["subtasks"]) == ["2", "3-1"]
    assert list(recam("analyze", runs[2], "--subtask", "3-1", "--json").json["subtasks"]) == ["2", "3-1"]


def test_the_cascades_stages_have_their_own_settings():
    def stages(preset, **chosen):
        recipe = recipe_for("cascade", preset, **chosen)
        return [
            (stage.learning_rate, stage.epochs, stage.warmup) for stage in map(recipe.of_stage, ("top5", "classifier"))
        ]

    assert recipe_for("cascade", "paper") == Recipe()
    assert stages("paper", classifier_epochs=5, epochs=2) == [(1e-5, 2, 0), (1e-5, 5, 0)]
    assert stages("small") == [(1e-5, 1, 0), (1e-4, 1, 0.1)]
    assert stages("small", learning_rate=0.5) == [(0.5, 1, 0), (0.5, 1, 0.1)]
    assert stages("large") == [(3e-5, 1, 0.1), (5e-5, 1, 0.1)]
    for preset in PRESETS:
        assert recipe_for("classifier", preset) == recipe_for("cascade", preset).of_stage("classifier")
    with pytest.raises(library.UsageError, match="For mlm, pass --epochs"):
        recipe_for("mlm", "small", classifier_epochs=5)


def test_the_small_summarizer_has_the_measured_recipe_and_flags_give_the_earlier_one():
    measured = {"learning_rate": 5e-4, "warmup": 0.1, "schedule": "linear", "clip_norm": 1}
    assert recipe_for("summarizer", "small") == Recipe(top_layers=4, **measured)
    plain = recipe_for("summarizer", "small", learning_rate=1e-4, warmup=0, schedule="constant", clip_norm=0)
    assert plain == Recipe(top_layers=4, learning_rate=1e-4)


@ON_RAY
def test_a_preset_says_what_is_read_and_the_trained_folder_keeps_it(roberta, tmp_path):
    rows, folder = write_rows(tmp_path / "rows.jsonl", colour_rows(8)), tmp_path / "cascade"
    trained = recam(
        "train", "cascade", "--preset", "large", "--model", roberta, "--train", rows, "--output", folder, "--json"
    )
    assert trained.json["system"]["summarizer"] is None
    stages = choose_system(str(folder), ModelChoices(), []).stages
    assert [(stage.context, stage.max_tokens) for stage in stages] == [("passage", 128), ("none", 128)]

    def by_name(system, model, **flags):
        chosen = choose_system(system, ModelChoices(model=str(model), **flags), [])
        return chosen.stages[0].context, chosen.stages[0].max_tokens

    assert by_name("classifier", folder / "classifier") == ("none", 128)
    assert by_name("classifier", folder / "classifier", max_tokens=64) == ("none", 64)
    assert by_name("classifier", folder / "classifier", summarizer=str(roberta)) == ("none", 128)
    assert by_name("classifier", folder / "classifier", context="summary", summarizer=str(roberta)) == ("summary", 128)
    assert by_name("mlm", folder) == ("passage", None)

    described = json.loads((folder / "system.json").read_text())
    described["system"]["stages"][1]["context"] = "summary3"
    described["system"]["summarizer"] = {"name": "some/summarizer", "revision": "a" * 40, "on_hub": True}
    (folder / "system.json").write_text(json.dumps(described))
    head = choose_system("classifier", ModelChoices(model=str(folder / "classifier")), [])
    assert (head.stages[0].context, head.summarizer.name) == ("summary3", "some/summarizer")
    assert by_name("classifier", folder / "classifier", summarizer=str(roberta)) == ("summary3", 128)


def test_a_gate_never_passes_over_the_dev_rows_in_silence(tmp_path):
    refused = recam(
        "train", "--preset", "best", "--train", "a", "--dev", "b", "--output", tmp_path, "--min-accuracy", 1
    )
    assert refused.code == 2 and "Pass --dev-rows" in refused.err

import os
import runpy
import subprocess
import sys

import pytest

from docs.write_flags import reference
from recam import cli
from recam.report.scores import print_metrics
from recam.report.training import print_training
from tests.helpers import ROOT, colour_rows, recam, write_rows


def test_a_letter_that_the_locale_lacks_is_printed_as_an_escape(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "A @placeholder.", "options": ["a", "b"], "label": "\\u00eb"}')
    command = [sys.executable, "-m", "recam", "data", "check", tmp_path / "a.jsonl", "--column", "article="]
    finished = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "\\xeb" in finished.stdout and "Traceback" not in finished.stderr


def test_help_imports_neither_ray_nor_torch():
    command = [sys.executable, "-X", "importtime", "-m", "recam", "score", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "--summarizer" in finished.stdout and "typer" in imported
    assert imported.isdisjoint({"ray", "torch", "transformers", "pyarrow"})


@pytest.mark.parametrize("name", ["nightly", "reproduce", "scale", "score", "summarize", "train"])
def test_a_job_script_is_the_command_of_its_name(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [f"{name}.py", "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / f"jobs/{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith(f"Usage: recam {name} ")


def commands(group, *path):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, *path, name)
        else:
            yield (*path, name)


@pytest.mark.parametrize("command", list(commands(cli.commands())), ids=" ".join)
def test_each_commands_help_has_an_example_with_flags_that_it_takes(command):
    description, _, flags = recam(*command, "--help").out.partition("Options:")
    example = description.partition("Example:")[2].partition("Arguments:")[0].split()
    assert example[: 1 + len(command)] == ["recam", *command]
    assert {word for word in example if word.startswith("--")} <= set(flags.split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("score missing.jsonl --output out", "No file of a known type"),
        ("score rows.jsonl --output rows.jsonl/out", "Check the path"),
        ("nightly rows.jsonl --output out --min-accuracy 80", "from 0 to 1, or a percentage"),
        ("nightly rows.jsonl --output out --max-drop nan", "from 0 to 1, or a percentage"),
        ("nightly rows.jsonl --output out --max-rejected -1", "from 0 to 1, or a percentage"),
        ("score rows.jsonl --output rows.jsonl", "is a file"),
        ("score rows.jsonl --output runtime_resources/working_dir_files/job/out", "temporary working folder"),
        ("train mln --train rows.jsonl --output out", "Choose from mlm"),
        ("train mlm --train rows.jsonl --output out --workers 3", "Pass --batch-size 3 or more, or --workers 2"),
        ("train mlm --train rows.jsonl --output out --dev rows.jsonl", "Every training row also occurs in --dev"),
        ("train mlm --train unlabelled.jsonl --output out", "no label"),
        ("train mlm --train rows.jsonl --output out --top-layers 0", "--top-layers cannot be '0'"),
        ("train mlp --train rows.jsonl --output out --top-layers 2", "Leave out --top-layers"),
        ("train mlp --train rows.jsonl --output out --similarity dot", "--similarity is for bert-s"),
        ("train summarizer --train rows.jsonl --output out --context none", "Leave out --context"),
        ("train top5 --train rows.jsonl --output out --loss options", "--loss is for mlm"),
        ("train cascade --train rows.jsonl --output out --pretraining-epochs 1", "--pretraining-epochs is for mlm"),
        ("train mlm --train rows.jsonl --output out --label-smoothing 5%", "Add --loss options"),
        ("train --preset best --train rows.jsonl --output out --loss vocabulary --hard-negatives 1", "Add --loss"),
        ("train mlm --train rows.jsonl --output out --member mlm", "--member is for an ensemble"),
        ("train ensemble --train rows.jsonl --output out --member mlm --epochs 2", "--epochs is for training a member"),
        ("train mlm --preset best --train rows.jsonl --output out", "Leave out 'mlm'"),
        ("train best --train rows.jsonl --output out", "Give --preset best and no SYSTEM"),
        ("train --train rows.jsonl --output out", "or one of mlm"),
        ("train --preset best --train rows.jsonl --output out --holdout 0", "--holdout above 0"),
        ("train --preset best --train rows.jsonl --output {bert}", "was not written by recam"),
        ("predict --question @placeholder --option a", "1 options"),
        ("score rows.jsonl --output out --system ensemble", "Run `recam train ensemble`"),
        ("score rows.jsonl --output out --min-confidence 95", "from 0 to 1, or a percentage"),
        ("data generate rows.jsonl --output {bert}", "holds files that were not generated"),
        ("explain rows.jsonl --row 4", "has no row 4"),
        ("explain rows.jsonl --question @placeholder", "Give either FILE"),
        ("explain --question Why? --option a --option b", "holds @placeholder 0 times"),
        ("explain rows.jsonl --html rows.jsonl", "ends in .html"),
        ("explain rows.jsonl --system mlp", "holds no head for mlp"),
        ("reproduce --output out --data .", "lacks Task_1_dev.jsonl"),
        ("reproduce --output out --only cascade,bert", "No row is called 'bert'"),
        ("train mlm --train rows.jsonl --output out --holdout 1", "--holdout cannot be '1'"),
        ("train mlm --train rows.jsonl --output out --learning-rate nan", "--learning-rate cannot be 'nan'"),
        ("train mlm --train rows.jsonl --output out --deadline tonight", "such as 90s, 30m or 1h30m"),
        ("train mlm --train rows.jsonl --output {roberta} --overwrite", "that training starts from"),
        ("train mlm --train rows.jsonl --output {bert}", "was not written by recam"),
    ],
)
def test_a_mistake_gets_a_short_message_and_exit_code_2(roberta, bert, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    write_rows("rows.jsonl", colour_rows(4))
    write_rows("unlabelled.jsonl", [{**row, "label": None} for row in colour_rows(4)])
    finished = recam(*command.format(roberta=roberta, bert=bert).split(), "--model", roberta)
    assert (finished.code, finished.out) == (2, "")
    assert message in finished.err and len(finished.err.splitlines()) <= 2


def test_the_reference_of_flags_is_what_their_declarations_give():
    assert reference() == (ROOT / "docs/flags.md").read_text(), "run `make docs`"


def test_a_subtasks_name_stays_text_in_the_table(capsys):
    subtask = {"scored": 3, "labelled": 0, "correct": 0, "accuracy": None, "ci95": None}
    rows = {"read": 3, "scored": 3, "rejected": 0, "reused": 0}
    print_metrics({"rows": rows, "subtasks": {"[/b]:x:\x1b[2J": subtask}})
    assert "[/b]:x:\\x1b[2J" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kept", "helped", "verdict"),
    [
        (0, False, "training did not help, so the starting weights are kept."),
        (9, True, "mlm: held-out accuracy went from 50.00% to 60.00%. Dev accuracy fell from 80.00% to 70.00%."),
    ],
)
def test_the_summary_says_whether_training_helped(capsys, kept, helped, verdict):
    evaluations = [
        {"step": 0, "loss": None, "held_out": 0.5, "dev": 0.8},
        {"step": 9, "loss": 1.0, "held_out": 0.6, "dev": 0.7},
    ]
    rows = dict.fromkeys(["train", "held_out", "also_in_dev", "rejected", "dev"], 1)
    stage = {"name": "mlm", "evaluations": evaluations, "kept_step": kept, "helped": helped}
    print_training({"rows": rows, "stages": [stage]})
    assert verdict in capsys.readouterr().out

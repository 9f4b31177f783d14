import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from recam.core.errors import RecamError
from recam.core.formats import Recipe
from recam.training.loop import StageTraining
from recam.training.optimizer import DistributedContext, SharedOptimizer
from recam.training.splits import Splits
from tests.helpers import BF16, FP32, colour_rows, load_stage, questions

ROWS = questions(colour_rows(31))
GOOD = Splits(ROWS[:21], ROWS[21:], [])
QUICK = Recipe(learning_rate=3e-3, epochs=2, warmup=0.1, schedule="linear", weight_decay=0.01, clip_norm=5)


def mislabelled(rows):
    return [replace(row, label=row.options.index("red")) for row in rows]


def start(folder, splits=GOOD, recipe=QUICK, name="mlm", runtime=FP32):
    stage = load_stage(name, folder, recipe=recipe, runtime=runtime)
    training = StageTraining(stage, splits, recipe, DistributedContext())
    training.prepare()
    return stage, training


def test_each_epoch_sees_every_row_once_with_even_classes(roberta, monkeypatch):
    batches = []
    monkeypatch.setattr(SharedOptimizer, "step", lambda _, batch: batches.append(batch) or 1.0)
    list(start(roberta, name="classifier")[1].run())
    assert [len(batch) for batch in batches] == [8, 8, 8, 8, 8, 2] * 2
    assert all(sum(example.targets[0] for example in batch) * 2 == len(batch) for batch in batches)
    right = Counter(example.input.ids.tobytes() for batch in batches for example in batch if example.targets == (1,))
    assert list(right.values()) == [2] * 21


def test_training_that_harms_keeps_the_starting_weights_whatever_dev_says(roberta):
    stage, training = start(roberta)
    list(training.run())
    assert training.report()["helped"]

    harmful = StageTraining(
        stage, Splits(mislabelled(GOOD.train), GOOD.held_out, mislabelled(ROWS)), QUICK, DistributedContext()
    )
    before = copy.deepcopy(stage.trainable.trained_weights())
    list(harmful.run())
    report = harmful.report()
    assert report["evaluations"][-1]["dev"] > report["evaluations"][0]["dev"]
    assert (report["kept_step"], report["helped"]) == (0, False)
    torch.testing.assert_close(harmful.best_weights, before, atol=0, rtol=0)


def test_without_held_out_rows_the_last_step_is_kept(roberta):
    _, training = start(roberta, replace(GOOD, held_out=[]))
    last = list(training.run())[-1]
    assert (training.report()["kept_step"], training.report()["helped"]) == (last.step, None)


@pytest.mark.parametrize("architecture", ["roberta", "bert", "modernbert"])
@pytest.mark.parametrize("runtime", [FP32, BF16], ids=["fp32", "bf16"])
def test_top_layers_leaves_every_other_weight_exactly_as_it_was(request, architecture, runtime, tmp_path):
    folder, recipe = request.getfixturevalue(architecture), Recipe(learning_rate=3e-3, top_layers=2)
    stage, training = start(folder, replace(GOOD, held_out=[]), recipe, runtime=runtime)
    list(training.run())
    stage.trainable.save(training.best_weights, tmp_path)
    before, after = load_file(folder / "model.safetensors"), load_file(tmp_path / "model.safetensors")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {part for name in changed for part in name.split(".") if part.isdigit()} == {"1", "2"}
    assert not any("embeddings" in name for name in changed)
    assert any(not name.startswith((architecture, "model.")) for name in changed)


def test_a_restored_run_ends_where_an_unbroken_one_does(roberta):
    _, unbroken = start(roberta)
    states = [copy.deepcopy(unbroken.state()) for progress in unbroken.run() if progress.evaluation]
    _, resumed = start(roberta)
    resumed.restore(states[1])
    assert min(progress.step for progress in resumed.run()) > states[1]["evaluations"][-1]["step"]
    torch.testing.assert_close(resumed.state()["weights"], states[-1]["weights"], atol=1e-6, rtol=0)
    assert resumed.report() == unbroken.report()


def test_a_run_is_also_saved_by_time_and_resumes_between_evaluations(roberta, monkeypatch):
    monkeypatch.setattr("recam.training.loop.CHECKPOINT_SECONDS", 0)
    (_, unbroken), (_, resumed), states = start(roberta), start(roberta), []
    list(unbroken.run(lambda state: states.append(copy.deepcopy(state))))
    assert len(states) == 22
    resumed.restore(states[7])
    assert resumed.step == 8 > states[7]["evaluations"][-1]["step"]
    list(resumed.run())
    torch.testing.assert_close(resumed.state()["weights"], states[-1]["weights"], atol=1e-6, rtol=0)
    assert resumed.report() == unbroken.report()


def test_rows_that_do_not_fit_the_memory_train_the_same_weights(roberta, monkeypatch):
    _, in_memory = start(roberta)
    monkeypatch.setattr("recam.training.spilled.BYTES_IN_MEMORY", 4000)
    _, spilled = start(roberta)
    assert 0 < len(spilled._train._first) < len(spilled._train) == 21
    assert [step.loss for step in spilled.run()] == [step.loss for step in in_memory.run()]


def test_a_loss_that_is_not_finite_stops_training(roberta):
    with pytest.raises(RecamError, match="Lower --learning-rate"):
        list(start(roberta, recipe=Recipe(learning_rate=1e30))[1].run())


def test_max_steps_ends_it_and_the_rate_falls_over_those_steps(roberta):
    steps = list(start(roberta, recipe=Recipe(epochs=50, max_steps=4, schedule="linear", learning_rate=4e-3))[1].run())
    assert [step.learning_rate for step in steps[1:]] == pytest.approx([4e-3, 3e-3, 2e-3, 1e-3])
    assert [step.step for step in steps if step.evaluation] == [0, 2, 4]


def test_patience_ends_it_and_a_restored_run_stays_ended(roberta):
    splits, recipe = replace(GOOD, train=mislabelled(GOOD.train)), Recipe(learning_rate=3e-3, epochs=9, patience=2)
    (_, training), (_, resumed) = start(roberta, splits, recipe), start(roberta, splits, recipe)
    list(training.run())
    report = training.report()
    assert (
        report["stopped_early"]
        and [evaluation["step"] for evaluation in report["evaluations"]][-3] == report["kept_step"]
    )
    resumed.restore(training.state())
    assert list(resumed.run()) == [] and resumed.report() == report


def test_a_checkpoint_of_the_first_release_is_judged_as_a_new_one_is(roberta):
    (_, unbroken), (_, resumed), states = start(roberta), start(roberta), []
    list(unbroken.run(lambda state: states.append(copy.deepcopy(state))))
    resumed.restore({name: states[2][name] for name in ("weights", "best_weights", "optimizer", "evaluations")})
    list(resumed.run())
    assert resumed.report() == unbroken.report()


def test_each_long_phase_is_counted(roberta):
    stage, counts = load_stage("mlm", roberta, recipe=QUICK), []
    training = StageTraining(stage, GOOD, QUICK, DistributedContext(), lambda *count: counts.append(count))
    assert not counts
    list(training.run())
    assert {unit: count for unit, *count in counts} == {
        "rows read": [31, 31],
        "rows evaluated": [10, 10],
        "steps": [22, 22],
    }

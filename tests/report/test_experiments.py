"""Test that what the experiments print and draw names their models and its axes."""

from recam.report.reproduction import print_reproduction
from recam.report.scaling import draw

MODEL = {"name": "a/model", "revision": "0", "on_hub": True}
STAGE = {"name": "mlm", "model": MODEL, "context": "passage", "max_tokens": None}


def test_the_scaling_plot_names_the_model_and_every_axis():
    figures = dict.fromkeys(["workers", "rows_per_second", "speedup", "efficiency", "startup_seconds", "seconds"], 1)
    experiment = {
        "work": "scoring",
        "corpus": "fixed",
        "made_up_rows": False,
        "simulated": False,
        "hardware": {"device": "a CPU", "precision": "fp32", "threads": 1},
        "settings": {"systems": {"*": {"name": "mlm", "stages": [STAGE], "summarizer": None}}},
        "counts": [figures | {"rows_per_second_range": [1, 1]}],
    }
    figure = draw(experiment)
    assert "a/model" in figure.get_suptitle()
    assert len(figure.axes) == 4 and all(axes.get_xlabel() and axes.get_ylabel() for axes in figure.axes)


def test_a_reproduction_names_the_presets_models_and_those_that_replace_them(capsys):
    flags = {"preset": "small", "overrides": {"t5_model": "a/t5"}, "folds": False, "seeds": [0]}
    print_reproduction({"tables": [], "trained_on": "train", "altered_files": [], **flags})
    printed = capsys.readouterr().out
    assert "FacebookAI/roberta-base for RoBERTa" in printed and "a/t5 for T5" in printed

"""Test the HTML reports in headless Chromium."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from recam.core.formats import ScoreSettings
from recam.core.options import LoadOptions
from recam.inference.choose import choose_settings
from recam.report.memo import MOST_MISTAKES, MOST_REJECTIONS
from recam.report.origins import origin_sentences
from recam.report.page import MOST_SUBTASKS
from recam.report.training_page import training_page
from recam.report.trend import trend
from recam.storage import files
from tests.helpers import read_json, recam
from tests.stand_in import option_0, told

MARKUP = "</script><img src=x onerror=alert(1)>\"'{{ 1 }}"
NONE_OF_1, SIX_OF_8 = "0.00% to 79.35%", "40.93% to 92.85%"  # Wilson intervals
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def opened(browser):
    """Yield a function that opens a folder's report. The test fails if a page has an error or makes a request."""
    page, trouble = browser.new_page(offline=True), []
    page.on("request", lambda request: request.url.endswith("report.html") or trouble.append(request.url))
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda happening: trouble.append(happening))

    def open_report(results, width=1200):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(Path(results, "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert not trouble


def table(page, section):
    return [
        cells
        for row in page.locator(f"#{section} tr:has(td.n)").all_inner_texts()
        if (cells := row.strip().split("\t"))
    ]


def axis_titles(page):
    return list(zip(*(page.locator(f".{axis}-title").all_inner_texts() for axis in "xy"), strict=True))


def sections(page):
    return [section.get_attribute("id") for section in page.locator("section").all()]


def trained_record(model, rows, accuracies):
    """Return the system.json of one stage that was evaluated twice, both times with these accuracies."""
    stage = {"name": "mlm", "context": "passage", "max_tokens": None}
    stage["model"] = {"name": model, "revision": "0", "on_hub": True}
    evaluations = [{"step": step, "loss": None, "held_out_loss": None, **accuracies} for step in (0, 2)]
    return {
        "format_version": 1,
        "system": {"name": "mlm", "stages": [stage], "summarizer": None},
        "date": "2026-01-01T00:00",
        "seconds": 1,
        "inputs": {},
        "accuracy": accuracies,
        "rows": {"train": 20, **rows},
        "stages": [{"name": "mlm", "batch_size": 2, "evaluations": evaluations, "kept_step": 2, "helped": None}],
    }


def test_it_shows_each_figure_and_filters_the_mistakes(tmp_path, scored, opened):
    first = [told(0, by="top5", sure=0.95)] * 6 + [
        told(1, by="top5", sure=0.95, question="The ferry @placeholder.")
    ] * 2
    scored(tmp_path, {"Task_1_a.jsonl": first})
    second = [told(1, by="classifier", sure=0.65, words=150), told(None, words=900), {}]
    other = [told(1, sure=0.99, question="A Ferry @placeholder.")]
    page = opened(scored(tmp_path, {"Task_1_b.jsonl": second, "Task_2.jsonl": other}, "--max-drop", "5%", code=3))
    assert "accuracy fell from 75.00% to 0.00%" in page.inner_text(".held")
    assert "8 rows read" in page.inner_text("#rows")

    page = opened(scored(tmp_path, {}, "--accept"))
    assert "60.00% accuracy, 95% interval 31.27% to 83.18%" in page.inner_text("#accuracy")
    assert not page.locator(".papers").count()
    assert "12 rows read: 11 scored (11 reused), 1 rejected" in page.inner_text("#rows")
    assert table(page, "branches")[:3] == [
        ["abstained", "1", "0.00%", NONE_OF_1],
        ["classifier", "1", "0.00%", NONE_OF_1],
        ["top5", "8", "75.00%", SIX_OF_8],
    ]
    assert table(page, "calibration")[:2] == [
        ["60 to 70%", "1", "0.00%", NONE_OF_1],
        ["90 to 100%", "8", "75.00%", SIX_OF_8],
    ]
    assert page.locator("#calibration .scale").first.inner_text().split() == ["0%", "50%", "100%"]
    assert f"error {(0.65 + 8 * 0.2) / 9:.3f}" in page.inner_text("#calibration")
    assert [row[:2] for row in table(page, "lengths")[:3]] == [
        ["0 to 99", "8"],
        ["100 to 199", "1"],
        ["800 or more", "1"],
    ]
    assert "Row 2 of" in page.inner_text("#rejected") and "a stand-in" in page.inner_text("#throughput")
    assert [(row[1], row[2], row[5]) for row in table(page, "trend")] == [
        ("done", "3", "0.00%"),
        ("gate failed", "3", "0.00%"),
        ("done", "8", "75.00%"),
    ]
    assert table(page, "trend")[-1][6] == SIX_OF_8 and page.locator(".series-1 .whisker").count() == 3
    assert axis_titles(page) == [("Runs with new rows", "Accuracy")]
    earlier, *_, later = (point.bounding_box() for point in page.locator(".series-1 circle").all())
    assert earlier["x"] < later["x"] and earlier["y"] < later["y"]

    shown = page.locator("#mistakes li:visible")
    assert shown.count() == 5 and "99.00% sure" in shown.first.inner_text()
    page.fill("#mistakes input", "FERRY ")
    assert (shown.count(), page.inner_text("output")) == (3, "3")
    page.select_option("#mistakes select", "2")
    assert shown.count() == 1


def test_it_leaves_out_what_has_nothing_to_say(tmp_path, scored, opened):
    page = opened(scored(tmp_path, {"a.jsonl": [told(0, None)]}))
    assert sections(page) == ["accuracy", "throughput"] and not page.locator("a").count()
    page = opened(scored(tmp_path, {"b.jsonl": [told(0, None, by="other")]}))
    assert sections(page) == ["accuracy", "branches", "throughput", "trend"]
    assert "Accuracy" not in page.inner_text("body") and axis_titles(page) == [("Runs with new rows", "Confidence")]
    page = opened(scored(tmp_path, {"c.jsonl": [told()]}))
    assert sections(page) == ["accuracy", "branches", "calibration", "throughput", "trend"]
    assert "unspecified" not in page.inner_text("body")


def test_it_names_the_model_that_a_folder_was_trained_from_while_that_holds_the_weights(tmp_path, roberta):
    folder = shutil.copytree(roberta, tmp_path / "system")
    (folder / "system.json").write_text(json.dumps(trained_record("a/start", {}, {})))
    settings = choose_settings(LoadOptions([str(folder)]))
    assert origin_sentences(settings, reads_s3=False) == [f"{folder} was trained from a/start."]
    (folder / "config.json").write_text("{}")
    assert origin_sentences(settings, reads_s3=False) == []
    shutil.rmtree(folder)
    assert origin_sentences(settings, reads_s3=False) == []


def test_a_report_on_local_results_asks_s3_nothing(monkeypatch):
    asked, system = [], trained_record("s3://bucket/system", {}, {})["system"]
    system["stages"][0]["model"]["on_hub"] = False
    settings = ScoreSettings(systems={"*": system}, subtask=None, precision="auto")
    monkeypatch.setattr("recam.storage.model_digests.owner", asked.append)
    assert origin_sentences(settings, reads_s3=False) == asked == []
    assert origin_sentences(settings, reads_s3=True) == [] and asked == ["s3://bucket/system"]


def test_a_training_report_has_the_model_the_axes_and_the_intervals(tmp_path, opened):
    def open_training(rows, accuracies):
        steps = [{"stage": "mlm", "step": step, "loss": 1.7 / step} for step in (1, 2)]
        (tmp_path / "report.html").write_bytes(training_page("out", trained_record("a/start", rows, accuracies), steps))
        return opened(tmp_path)

    page = open_training({"held_out": 8, "dev": 1}, {"held_out": 0.75, "dev": 0})
    assert page.inner_text("h1") == "Training mlm from a/start"
    assert page.inner_text("#accuracy") == f"0.00% dev accuracy on 1 row, 95% interval {NONE_OF_1}"
    assert f"75.00%\t{SIX_OF_8}\t0.00%\t{NONE_OF_1}" in page.inner_text(".evaluations")
    assert axis_titles(page) == [("Step", "Loss")] and page.inner_text(".y-ticks").split() == ["0", "1", "2"]
    page = open_training({"held_out": 0, "dev": 0}, {"held_out": None, "dev": None})
    assert not page.locator("#accuracy, .evaluations").count()


def test_a_run_whose_rows_are_all_held_has_a_rate():
    rows = {"scored": 30, "reused": 30}
    record = {"started": "", "status": "gate_failed", "seconds": 10, "rows": rows, "work": {"rows": 270}}
    assert trend([record], {}, "")["last_work"]["rate"] == 27


@pytest.mark.parametrize("width", [360, 1200])
def test_users_text_stays_text_and_within_the_screen(tmp_path, scored, opened, width):
    rows = [told(1, question=f"{MARKUP} @placeholder {'x' * 900}", options=[MARKUP, "y" * 900], subtask=MARKUP)]
    rows.append(told(label="<img/src=x>"))
    scored(tmp_path, {"<b>.jsonl": rows})
    page = opened(scored(tmp_path, {"more.jsonl": [told(subtask=MARKUP), told(subtask="z" * 900)]}), width)
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1
    assert all(MARKUP[:20] in page.inner_text(f"#{part}") for part in ("accuracy", "mistakes", "trend"))
    assert "the label '<img/src=x>'" in page.inner_text("#rejected")
    page.select_option("#mistakes select", MARKUP)
    assert page.locator("#mistakes li:visible").count() == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_it_shows_a_mistakes_passage_and_the_figures_by_kept_column(tmp_path, scored, opened):
    wrong = told(1, sure=0.6, **{"<b>": MARKUP, "n": 2})
    wrong["article"] += f" {MARKUP} {'x' * 900}"
    rows = [told(sure=0.9, **{"<b>": MARKUP, "n": 0}), told(**{"<b>": None, "n": 1}), wrong]
    results = scored(tmp_path, {"a.jsonl": rows}, "--keep-columns", "<b>,n")
    assert recam("report", results, "--passages").code == 0
    page = opened(results, 360)
    none, marked = table(page, "columns")
    assert none == ["(none)", "1", "75.00%", "100.00%", "20.65% to 100.00%"]
    assert marked[1:] == ["2", "75.00%", "50.00%", "9.45% to 90.55%"]
    assert page.inner_text("#columns caption") == "<b>" and marked[0].startswith(MARKUP[:20])
    page.click("#mistakes summary")
    assert wrong["article"] in page.inner_text("#mistakes") and page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_its_size_is_bounded(tmp_path, scored):
    text = "&" * 2000
    options = [text, f"a{text}"]
    wrong = [told(1, question=f"{text}@placeholder{text}", options=options, subtask=n % 40) for n in range(300)]
    wrong = [row | {"article": row["article"] + f" {text}"} for row in wrong]
    results = scored(tmp_path, {"rows.jsonl": wrong + [text] * 200})
    page = Path(recam("report", results, "--passages", "--json").json["report"]).read_text()
    assert page.count("<li") == MOST_MISTAKES + MOST_REJECTIONS and page.count("<h2>Subtask") == MOST_SUBTASKS
    assert len(page) < 1_000_000


def test_it_is_rebuilt_the_same_from_the_stored_results(folder, scored):
    results = scored(folder, {"rows.jsonl": [told(0, None)]})
    written = files.read(f"{results}/report.html")
    assert b"none with a label" in written
    files.delete(f"{results}/report.html")
    files.write(f"{results}/history/20000101T000000.000000Z-00000000.json", b"damaged")
    assert recam("report", results, "--json").json["report"] == f"{results}/report.html"
    assert files.read(f"{results}/report.html") == written


def test_the_papers_figures_stand_beside_an_official_file_alone(tmp_path, scored, recam_data):
    first, second = (
        [json.loads(line) for line in (recam_data / f"Task_{n}_dev.jsonl").read_bytes().splitlines()] for n in (1, 2)
    )
    second[0]["label"] = (second[0]["label"] + 1) % 5
    shards = {"Task_1_x.jsonl": first[400:], "Task_1_y.jsonl": first[:400], "Task_2_dev.jsonl": second}
    page = Path(scored(tmp_path, shards, answer=option_0), "report.html").read_text()
    assert "Shukla et al., cascade" in page and "87.25%" in page and "48.00%" in page
    assert "88.40%" not in page


def test_a_report_that_fails_leaves_the_run_complete(tmp_path, scored):
    files.write(f"{tmp_path}/out/history/20000101T000000.000000Z-00000000.json", b'{"format_version": 1}')
    page = Path(scored(tmp_path, {"a.jsonl": [told()]}), "report.html")
    page.unlink()
    page.mkdir()
    assert read_json(f"{scored(tmp_path, {'b.jsonl': [told()]})}/metrics.json")["rows"]["scored"] == 2

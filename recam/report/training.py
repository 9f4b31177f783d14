"""Print the results of training, and put into words whether it helped."""

from statistics import fmean, stdev
from typing import Any

from recam.report.terminal import new_table, percent, print_table


def print_system(description: dict[str, Any]) -> None:
    """Print the result of `recam train`, whether that is one system, an ensemble, or a system for each seed."""
    if "seeds" in description:
        _print_seeds(description["seeds"])
    elif description["system"].get("ensemble"):
        print_ensemble(description)
    else:
        print_training(description)


def judged_accuracy(description: dict[str, Any]) -> tuple[str, float | None]:
    """Return which rows a trained system is judged on, such as "dev" or "held-out", and its accuracy on them.

    Dev rows are preferred where there are any.
    """
    if results := description.get("results"):
        learnt, dev = (results[part]["ensemble"]["accuracy"] for part in ("train", "dev"))
        return ("training", learnt) if dev is None else ("dev", dev)
    first, *later = description["stages"]
    shares = description.get("accuracy") or kept_evaluation(first)  # 0.1.0 measured each stage alone
    whose = "first stage's " if later and not description.get("accuracy") else ""
    return (f"{whose}held-out", shares["held_out"]) if shares["dev"] is None else (f"{whose}dev", shares["dev"])


def kept_evaluation(stage: dict[str, Any]) -> dict[str, Any]:
    return next(evaluation for evaluation in stage["evaluations"] if evaluation["step"] == stage["kept_step"])


def _print_seeds(systems: dict[str, Any]) -> None:
    by_seed = {seed: judged_accuracy(description) for seed, description in systems.items()}
    table = new_table("Seed", f"{next(iter(by_seed.values()))[0].capitalize()} accuracy")
    for seed, (_, share) in by_seed.items():
        table.add_row(seed, percent(share))
    shares = [share for _, share in by_seed.values() if share is not None]
    spread = []
    if len(shares) > 1:
        spread.append(f"Mean {percent(fmean(shares))}, standard deviation {percent(stdev(shares))}.")
    stages = ((seed, stage) for seed, description in systems.items() for stage in description.get("stages", []))
    print_table(table, *spread, *(f"Seed {seed}, {verdict(stage)}" for seed, stage in stages))


def print_training(description: dict[str, Any]) -> None:
    table = new_table("Stage", "Step", "Loss", "Held-out accuracy", "Dev accuracy", "")
    for stage in description["stages"]:
        for evaluation in stage["evaluations"]:
            table.add_row(
                stage["name"],
                str(evaluation["step"]),
                "-" if evaluation["loss"] is None else f"{evaluation['loss']:.3f}",
                percent(evaluation["held_out"]),
                percent(evaluation["dev"]),
                "kept" if evaluation["step"] == stage["kept_step"] else "",
            )
    rows = (
        "Rows: {train:,} trained on, {held_out:,} held out, {also_in_dev:,} dropped as also in dev, "
        "{rejected:,} rejected; {dev:,} dev rows reported."
    )
    lines = [rows.format(**description["rows"]), *map(verdict, description["stages"])]
    part, share = judged_accuracy(description)
    if len(description["stages"]) > 1 and description.get("accuracy") and share is not None:
        lines.append(f"The stages together: {part} accuracy {percent(share)}.")
    print_table(table, *lines)


def print_ensemble(description: dict[str, Any]) -> None:
    ensemble, results, rows = description["system"]["ensemble"], description["results"], description["rows"]
    headers = ["System", "Weight", "Accuracy", "Off by"]
    if rows["dev"]:
        headers += ["Dev accuracy", "Off by"]
    else:
        results = {"train": results["train"]}
    table = new_table(*headers)

    def add(name: str, weight: str, *by_part: dict[str, Any]) -> None:
        shares = (figures[measure] for figures in by_part for measure in ("accuracy", "calibration_error"))
        table.add_row(name, weight, *map(percent, shares))

    by_member = (part["members"] for part in results.values())
    for member, weight, *figures in zip(ensemble["members"], ensemble["together"]["weights"], *by_member, strict=True):
        stage = member["stages"][0]
        reads = f"{stage['max_tokens']} tokens" if stage["max_tokens"] else stage["context"]
        add(f"{member['name']}, {reads}", f"{weight:.2f}", *figures)
    for name in filter(description.get, ("in_passage", "rarity")):
        table.add_row(name.replace("_", " "), f"{ensemble['together'].get(name, 0):.2f}")
    add("ensemble", "", *(part["ensemble"] for part in results.values()))
    lines = [
        "Off by: the expected calibration error. The first two figures are of the rows learnt on.",
        "Rows: {train:,} learnt on, {seen_by_members:,} that a member was trained on, "
        "{also_in_dev:,} dropped as also in dev, {rejected:,} rejected; {dev:,} dev rows reported.".format(**rows),
    ]
    if len(ensemble["members"]) > 1:
        lines.append(
            f"The later members were needed for {results['train']['all_asked'] / rows['train']:.0%} of the rows."
        )
    if not rows["dev"]:
        lines.append("For its accuracy on other rows, run `recam score` with this folder as --system.")
    print_table(table, *lines)


def verdict(stage: dict[str, Any]) -> str:
    """Return sentences that say whether training improved a stage's held-out accuracy by more than chance."""
    start, kept = stage["evaluations"][0], kept_evaluation(stage)
    change = f"held-out accuracy went from {percent(start['held_out'])} to {percent(kept['held_out'])}"
    if stage["helped"] is None:
        text = "no rows were held out, so the last step is kept, whether or not training helped."
    elif kept is start:
        text = "training did not help, so the starting weights are kept."
    elif "chance" in stage:
        text = f"it may still be at chance ({percent(stage['chance'])}): {change}. Give it more rows or more steps."
    elif "p_value" not in stage:  # 0.1.0 made no test
        text = f"{change}."
    elif stage["helped"]:
        text = f"training helped: {change} (p = {stage['p_value']:.2g})."
    elif kept["held_out"] > start["held_out"]:
        text = f"{change}, which may be chance (p = {stage['p_value']:.2g})."
    else:
        text = f"training did not help: {change}."
    if start["dev"] is not None and kept["dev"] < start["dev"]:
        text += f" Dev accuracy fell from {percent(start['dev'])} to {percent(kept['dev'])}."
    if stage.get("stopped_early"):
        text += f" --patience ended it at step {stage['evaluations'][-1]['step']}."
    return f"{stage['name']}: {text}"

"""What training did, as tables on stdout."""

from typing import Any

from recam.report.terminal import new_table, percent, print_table


def print_system(description: dict[str, Any]) -> None:
    (print_ensemble if description["system"].get("ensemble") else print_training)(description)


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
    print_table(table, rows.format(**description["rows"]), *map(_verdict, description["stages"]))


def print_ensemble(description: dict[str, Any]) -> None:
    ensemble, results, rows = description["system"]["ensemble"], description["results"], description["rows"]
    results = results if rows["dev"] else {"train": results["train"]}
    table = new_table("System", "Weight", "Accuracy", "Off by", *["Dev accuracy", "Off by"] * bool(rows["dev"]))

    def add(name: str, weight: str, *figures: dict[str, Any]) -> None:
        table.add_row(
            name, weight, *(percent(own[key]) for own in figures for key in ("accuracy", "calibration_error"))
        )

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


def _verdict(stage: dict[str, Any]) -> str:
    start = stage["evaluations"][0]
    kept = next(evaluation for evaluation in stage["evaluations"] if evaluation["step"] == stage["kept_step"])
    if stage["helped"] is None:
        verdict = "no rows were held out, so the last step is kept, whether or not training helped."
    elif kept is start:
        verdict = "training did not help, so the starting weights are kept."
    else:
        change = f"{percent(start['held_out'])} to {percent(kept['held_out'])}"
        verdict = f"training {'helped' if stage['helped'] else 'did not help'}: held-out accuracy went from {change}."
    if start["dev"] is not None and kept["dev"] < start["dev"]:
        verdict += f" Dev accuracy fell from {percent(start['dev'])} to {percent(kept['dev'])}."
    return f"{stage['name']}: {verdict}"

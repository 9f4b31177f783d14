"""Print the results of benchmarks and scaling experiments as tables."""

from typing import Any

from recam.core.formats import SystemSpec
from recam.report.terminal import new_table, percent, print_table, printable


def print_bench(bench: dict[str, Any]) -> None:
    for work, result in bench["works"].items():
        print_work(work, result)
    print("A ratio is the first line's speed over that line's, on the same rows.")
    print("On {device}; threads: {threads}.".format(**bench["hardware"]))
    for model in bench["models"].values():
        length = f", and every summary has {model['new_tokens']} new tokens" if "new_tokens" in model else ""
        print(f"{printable(model['name'])} has {'random' if model['random_weights'] else 'its own'} weights{length}.")
    if bench["made_up_rows"]:
        print("The rows are made up, with the lengths of the ReCAM dev files.")


def print_work(work: str, result: dict[str, Any]) -> None:
    """Print one benchmark's table, which compares the speed and answers of its contenders."""
    contenders = result["contenders"]
    is_fast = "accuracy" in contenders[0]
    title = f"{work.replace('_', ' ').capitalize()}, {result['rows']:,} rows"
    table = new_table(title, "Rows a second", "Ratio", "By round", "Same", *(["Accuracy"] if is_fast else []))
    for contender in contenders:
        rounds = f"{min(contender['ratio_by_round']):.2f} to {max(contender['ratio_by_round']):.2f}"
        ratios = ("", "") if contender is contenders[0] else (f"{contender['ratio']:.2f}", rounds)
        shares = [percent(contender[name], 1) for name in ("same_answers", "accuracy") if name in contender]
        table.add_row(printable(contender["name"]), _rate(contender["rows_per_second"]), *ratios, *shares)
    lines = [_how_it_ran(contender, result["rows"]) for contender in contenders]
    lines += [f"{name} is left out, since {printable(reason)}." for name, reason in result["left_out"].items()]
    if result["reference"]:
        lines.append(f"Same: the share of answers that equal those of {result['reference']}.")
    if is_fast:
        lines.append("Same: the share of answers that equal the system's exact pass. For a peer, that is its own.")
    if result["matrix_share"]:
        rate = result["matrix_flop_per_second"] / 1e9
        lines.append(
            f"{contenders[0]['name']} reaches {result['matrix_share']:.0%} of the matrix rate, {rate:,.0f} GFLOP/s."
        )
    if "time_over_tokenizing" in result:
        lines.append(f"A row takes recam {result['time_over_tokenizing']:.2f} times as long as tokenizing its passage.")
    print_table(table, *lines, "")


def _how_it_ran(contender: dict[str, Any], rows: int) -> str:
    parts = [contender["settings"]]
    if contender["rows"] < rows:
        parts.append(f"on {contender['rows']:,} of the rows")
    if contender["startup_seconds"] is None:
        parts.append(f"{contender['warm_up_seconds']:.0f} s of loading and warm-up apart")
    else:
        parts.append(f"{contender['startup_seconds']:.0f} s of start-up apart")
    if learning := contender.get("learning"):
        steps = ", ".join(f"{step} {margin:g}" for step, margin in learning["thresholds"].items()) or "none"
        parts.append(f"thresholds learnt on {learning['rows']:,} rows in {learning['seconds']:.0f} s: {steps}")
        parts.append(f"{contender['work']:.0%} of the exact pass's tokens times layers")
    if contender["peak_gpu_bytes"] is not None:
        parts.append(f"at most {contender['peak_gpu_bytes'] / 2**30:.1f} GiB of the GPU")
    if contender["fallback"]:
        parts.append(f"it left the tuned path: {printable(contender['fallback'])}")
    return f"{printable(contender['name'])}: {'; '.join(parts)}."


def print_scaling(experiment: dict[str, Any]) -> None:
    priced = experiment["hourly_price"] is not None
    headers = ["Rows", "Rows a second", "Speed-up", "Efficiency", "Start-up", "Same"]
    if priced:
        headers.append("Cost")
    table = new_table("Workers", *headers)
    for count in experiment["counts"]:
        table.add_row(
            str(count["workers"]),
            f"{count['rows']:,}",
            _rate(count["rows_per_second"]),
            f"{count['speedup']:.2f}",
            percent(count["efficiency"], 1),
            f"{count['startup_seconds']:.0f} s",
            percent(count["agreement"], 1),
            *([f"{count['cost_per_million_rows']:,.2f}"] if priced else []),
        )
    same = "Same: the share of answers that equal the first run's."
    cost = [f"Cost is for a million rows, at {experiment['hourly_price']:g} an hour for each worker."] if priced else []
    print_table(table, f"{scaling_title(experiment)}.", "Rates are medians, and leave out start-up.", same, *cost)


def scaling_title(experiment: dict[str, Any]) -> str:
    """Return a line that names a scaling experiment's work, system, corpus and hardware."""
    work, hardware, settings = experiment["work"], experiment["hardware"], experiment["settings"]
    corpus = f"a {experiment['corpus']} corpus"
    if experiment["made_up_rows"]:
        corpus += " of made-up rows"
    if experiment["simulated"]:
        return f"A simulation of {work} on {corpus}, with {hardware['device']}"
    systems = [settings["system"]] if work == "training" else settings["systems"].values()
    described = printable(" and ".join(SystemSpec(**system).describe() for system in systems))
    machine = "{device} in {precision}, threads for each worker: {threads}".format(**hardware)
    return f"{work.capitalize()} on {corpus}, by {described}, with {machine}"


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"

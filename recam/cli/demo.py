"""`recam demo`."""

from recam.cli import console, options
from recam.core.settings import Hardware
from recam.report.terminal import print_metrics, print_report
from recam.report.training import print_training


def demo(
    output: options.Output = "runs/demo",
    workers: options.Workers = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Train the cascade on a bundled sample with --preset small, then summarize and score.

    Example: recam demo --output runs/demo
    """

    def work() -> console.Document:
        from recam.experiments.demo import demo

        return demo(output, Hardware(workers, verbose=verbose))

    def show(result: console.Document) -> None:
        print_training(result["training"])
        print()
        print_metrics(result["metrics"])
        print("The sample is small, model-written and model-labelled: no benchmark.")
        print_report({"report": f"{output.rstrip('/')}/results/report.html"})

    console.run(work, show, as_json, verbose)

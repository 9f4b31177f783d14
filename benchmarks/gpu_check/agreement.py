"""Check the tuned path against Transformers' layers in fp32, on the same rows.

How far bf16 may stray depends on the model, so there the limit is a multiple of how far Transformers' own bf16 does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import TypeVar

import torch
from torch import Tensor

from benchmarks.gpu_check.results import Finding, Job, fallback_problem
from benchmarks.gpu_check.workspace import Workspace
from recam.core.formats import Precision
from recam.core.records import Answer, Question
from recam.experiments.bench import ours
from recam.experiments.bench.peers import Ids, PlainSummarizer
from recam.experiments.bench.timing import Rows, release_memory
from recam.models.runtime import Runtime
from recam.models.summarize.summary_model import SummaryModel

Output = TypeVar("Output")

_BF16_MULTIPLE = 3
_EARLY_STEPS = 8
# Each pair is the limit in fp32, and the lowest limit in bf16, where Transformers may happen to be exact.
_SCORES, _LOSS, _GRADIENTS, _SUMMARIES = (1e-4, 0.01), (1e-4, 0.02), (1e-3, 0.03), (0.0, 0.1)


def check(job: Job) -> Iterator[Finding]:
    """Compare the tuned path's scores, summaries, loss and gradients with Transformers', and yield the findings."""
    space = Workspace(job)
    # A CPU emulates bf16 where it must. Some GPUs cannot.
    has_bf16 = not space.use_gpu or space.runtime().dtype is torch.bfloat16
    precisions: list[Precision] = ["fp32", "bf16"] if has_bf16 else ["fp32"]
    has_problem = False
    for compare in (_scores, _summaries, _uneven_summaries, _training):
        for finding in compare(space, precisions):
            if finding.problem:
                has_problem = True
            yield finding
        release_memory()
    verdict = f"Scores, summaries, loss and gradients agree in {' and '.join(precisions)}."
    yield Finding("precisions", precisions, None if has_problem else verdict)


def within(name: str, difference: float, limit: float) -> Finding:
    """Return a finding that records a difference, and that is a problem if the difference exceeds `limit`."""
    problem = None if difference <= limit else f"{name}: off by {difference:.3g}, and the limit is {limit:.3g}."
    return Finding(name, {"difference": difference, "limit": limit}, problem=problem)


def _scores(space: Workspace, precisions: Sequence[Precision]) -> Iterator[Finding]:
    """Compare the options' log-probabilities on the tuned path with those from Transformers' layers."""
    system, rows = ours.system("mlm", space.folder), _varied_rows(space, "same scores")

    def log_probabilities(runtime: Runtime) -> Tensor:
        answers = ours.local_scorer(runtime).answer(system, rows)
        if refused := [answer for answer in answers if not isinstance(answer, Answer)]:
            raise RuntimeError(f"A row was rejected, since {refused[0].reason}.")
        return torch.tensor(
            [answer.probabilities for answer in answers if isinstance(answer, Answer)], dtype=torch.float64
        ).log()

    exact = log_probabilities(_transformers(space, "fp32"))
    measures = {"scores": (lambda scores: (scores - exact).abs().max().item(), _SCORES)}
    yield from _compare(space, precisions, log_probabilities, log_probabilities, measures)


def _summaries(space: Workspace, precisions: Sequence[Precision]) -> Iterator[Finding]:
    """Compare recam's summaries with those of `generate`: token for token in fp32, and by likelihood in bf16."""
    folder, rows = space.folder("summarizer"), _varied_rows(space, "same summaries")
    oracle = PlainSummarizer(folder, space.runtime().device, torch.float32, batch_size=8)
    inputs = oracle.inputs(rows)
    exact = oracle.search(inputs)
    distinct = len(set(map(tuple, exact)))
    blind = None if distinct > 1 else "Every passage has the same summary, so comparing them shows nothing."
    yield Finding("distinct summaries", distinct, problem=blind)

    def tuned(runtime: Runtime) -> list[Ids]:
        return SummaryModel(folder, runtime).search(inputs)

    def generate(runtime: Runtime) -> list[Ids]:
        return replace(oracle, dtype=runtime.dtype).search(inputs)

    def differing(summaries: list[Ids]) -> float:
        return sum(list(tokens) != expected for tokens, expected in zip(summaries, exact, strict=True))

    # In bf16 a near tie may go the other way, but the summary must be about as likely.
    likelihood = partial(_log_likelihood, oracle, inputs)
    best = likelihood(exact)
    yield from _compare(space, precisions[:1], tuned, generate, {"summaries that differ": (differing, _SUMMARIES)})
    shortfall = {"summaries' log-likelihood": (lambda summaries: best - likelihood(summaries), _SUMMARIES)}
    yield from _compare(space, precisions[1:], tuned, generate, shortfall)


def _uneven_summaries(space: Workspace, precisions: Sequence[Precision]) -> Iterator[Finding]:
    """Compare summaries with those of `generate` where most end early, so that the search moves the others up."""
    source, folder = space.folder("summarizer"), space.folder("uneven summarizer")
    oracle = PlainSummarizer(source, space.runtime().device, torch.float32, batch_size=8)
    inputs = sorted(oracle.inputs(_varied_rows(space, "same summaries")), key=len)
    # A random model never chooses to end. So a word of one summary becomes the end, and its passage comes many times.
    settings, middle = oracle.model.generation_config, inputs[len(inputs) // 2]
    settings.update(num_beams=1, length_penalty=1.0)
    words = [set(tokens[1:_EARLY_STEPS]) for tokens in oracle.search(inputs)]
    end = min(words[len(inputs) // 2], key=lambda word: sum(word in others for others in words))
    settings.update(eos_token_id=end, forced_eos_token_id=None, min_new_tokens=None)
    folder.mkdir()
    settings.save_pretrained(folder)
    for file in source.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)

    inputs += [middle] * 3 * len(inputs)
    exact = [tokens[: tokens.index(end, 1) + 1] if end in tokens[1:] else tokens for tokens in oracle.search(inputs)]
    lengths = sorted(set(map(len, exact)))
    yield Finding("summaries' lengths", lengths, problem=None if len(lengths) > 1 else "All summaries have one length.")
    tuned = SummaryModel(folder, space.runtime("fp32")).search(inputs)
    differing = sum(list(tokens) != expected for tokens, expected in zip(tuned, exact, strict=True))
    yield within("summaries of uneven lengths that differ", differing, 0)


def _training(space: Workspace, precisions: Sequence[Precision]) -> Iterator[Finding]:
    """Compare the loss and the gradients of one training step with those from Transformers' layers."""
    system, rows = ours.system("mlm", space.folder), _varied_rows(space, "same gradients")

    def step(runtime: Runtime) -> tuple[float, dict[str, Tensor]]:
        training = ours.TrainingSteps(system, runtime, len(rows), dropout=False)
        [loss, *_] = training(rows)
        weights = training.trainable.trained_weights()
        return loss, {name: weight.grad for name, weight in weights.items() if weight.grad is not None}

    loss, gradients = step(_transformers(space, "fp32"))
    measures: dict[str, tuple[Callable[[tuple[float, dict[str, Tensor]]], float], tuple[float, float]]] = {
        "loss": (lambda other: abs(other[0] - loss), _LOSS),
        "gradients": (lambda other: gradient_error(other[1], gradients), _GRADIENTS),
    }
    yield from _compare(space, precisions, step, step, measures)


def gradient_error(gradients: dict[str, Tensor], exact: dict[str, Tensor]) -> float:
    """Return the largest error of any weight's gradient, as a share of that gradient's norm.

    It is NaN if there is no gradient at all.
    """
    sizes = torch.stack([gradient.norm() for gradient in exact.values()])
    errors = torch.stack([(gradients[name] - gradient).norm() for name, gradient in exact.items()])
    # Some gradients, such as those of the keys' biases, are zero but for rounding.
    return (errors / sizes.maximum(0.01 * sizes.median())).max().item()


def _compare(
    space: Workspace,
    precisions: Sequence[Precision],
    tuned: Callable[[Runtime], Output],
    transformers: Callable[[Runtime], Output],
    measures: dict[str, tuple[Callable[[Output], float], tuple[float, float]]],
) -> Iterator[Finding]:
    """Run the tuned path in each precision, and yield whether each measure stays within its limit.

    A measure is a function that gives an output's distance from the exact one, with its limits for fp32 and bf16.
    """
    for precision in precisions:
        limits = {name: in_fp32 for name, (_, (in_fp32, _)) in measures.items()}
        if precision == "bf16":
            baseline = transformers(_transformers(space, precision))
            limits = {
                name: max(_BF16_MULTIPLE * distance(baseline), least)
                for name, (distance, (_, least)) in measures.items()
            }
            del baseline
        release_memory()
        runtime = space.runtime(precision)
        output = tuned(runtime)
        if reason := runtime.describe().get("fallback"):
            name = f"{next(iter(measures))} in {precision}"
            yield Finding(f"fallback of {name}", reason, problem=fallback_problem(f"For {name}, recam", reason))
        for name, (distance, _) in measures.items():
            yield within(f"{name} in {precision}", distance(output), limits[name])
        del output


def _transformers(space: Workspace, precision: Precision) -> Runtime:
    """Return a runtime that computes with Transformers' own layers, and not on the tuned path."""
    return replace(Runtime.choose(space.use_gpu, precision, False), differentiable=True)


@torch.inference_mode()
def _log_likelihood(oracle: PlainSummarizer, inputs: Sequence[Ids], summaries: Sequence[Ids]) -> float:
    """Return the mean log-probability that the oracle gives to a token of the summaries."""
    tokens = torch.tensor(summaries, device=oracle.device)
    logits = oracle.model(**oracle.padded(inputs), decoder_input_ids=tokens[:, :-1]).logits
    return logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).mean().item()


def _varied_rows(space: Workspace, use: str) -> Rows:
    """Return the workspace's rows with each passage rewritten in three of its words.

    Made-up passages all have the same words, so a random model could not tell them apart.
    """

    def varied(row: Question) -> Question:
        random, words = Random(row.row), row.passage.split()
        passage = " ".join(random.choices(random.sample(words, 3), k=len(words)))
        # An option of two words takes a pass of its own.
        last = f"{row.options[-1]} {words[0]}" if row.row % 2 else row.options[-1]
        return replace(row, passage=passage, options=(*row.options[:-1], last))

    return list(map(varied, space.data(use).rows))

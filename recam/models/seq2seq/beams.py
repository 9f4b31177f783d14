"""Keep the beams of many passages, and choose among their continuations one step at a time.

Shapes: B passages, K beams, C = 2K candidates, M tokens of the longest summary, V words.
All of it stays on the device and changes in place, so that a step can be a CUDA graph.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recam.models.seq2seq.beam_config import BeamConfig
from recam.models.seq2seq.encoder_decoder import WORD_GROUP


@dataclass(frozen=True)
class Hypothesis:
    """A `Hypothesis` is a finished summary with its score."""

    tokens: list[int]  # with the start and end tokens; none if the model's scores were not finite
    score: float  # the sum of the log-probabilities, over the length penalty


@dataclass(frozen=True)
class Phase:
    """A `Phase` says whether a step of the search must write a forced token, and whether it is the last step."""

    forced: int | None
    last: bool

    @classmethod
    def after(cls, length: int, config: BeamConfig) -> "Phase":
        """Return what is special about the decoding step that follows a summary's first `length` tokens.

        That is the token that the step is forced to write, if any, and whether it is the last step.
        """
        return cls(config.forced(length), length + 1 >= config.max_length)


class Beams:
    """A `Beams` holds the tokens and scores of each passage's beams, and its best finished summary so far."""

    def __init__(self, passages: int, config: BeamConfig, device: torch.device) -> None:
        self._config = config
        as_integers: dict[str, Any] = {"dtype": torch.long, "device": device}
        self.position = torch.zeros(1, **as_integers)  # of the newest token
        self.tokens_BKM = torch.zeros(passages, config.beams, config.max_length, **as_integers)
        self.ancestors_BKM = torch.zeros_like(self.tokens_BKM)  # the beam that a beam was, at each position
        self.best_BM = torch.zeros(
            passages, config.max_length, **as_integers
        )  # the best finished summary; -1 follows it
        self.done_B = torch.zeros(passages, dtype=torch.bool, device=device)
        self._scores_BK = torch.zeros(passages, config.beams, device=device)
        self._finished_scores_BK = torch.zeros_like(self._scores_BK)  # from the best down
        self._beam_numbers = torch.arange(config.beams, device=device)

    @property
    def by_passage(self) -> list[Tensor]:
        """Return every tensor of the search's state that has the passages along its first axis."""
        return [
            self.tokens_BKM,
            self.ancestors_BKM,
            self.best_BM,
            self.done_B,
            self._scores_BK,
            self._finished_scores_BK,
        ]

    def results(self, passages: int) -> list[tuple[bool, Hypothesis]]:
        """Return for each of the first `passages` passages whether its search is done, and its best summary so far.

        The host waits for the device once.
        """
        columns = self.done_B[:, None], self._finished_scores_BK[:, :1], self.best_BM
        table = torch.cat([column[:passages].float() for column in columns], 1).cpu().numpy()
        return [(bool(row[0]), Hypothesis(row[2:][row[2:] >= 0].astype(int).tolist(), float(row[1]))) for row in table]

    def start(self) -> None:
        """Reset every beam to the start token alone."""
        self.position.zero_()
        self.done_B.zero_()
        for unknown in (self.tokens_BKM, self.ancestors_BKM, self.best_BM):
            unknown.fill_(-1)
        self.tokens_BKM[:, :, 0] = self._config.start
        self.ancestors_BKM[:, :, 0] = self._beam_numbers
        self._scores_BK.fill_(-1e9)[:, 0] = 0  # the beams start alike, and only one may branch
        self._finished_scores_BK.fill_(-math.inf)

    def advance(self, log_probabilities_BKV: Tensor, phase: Phase) -> None:
        """Take one step of beam search: extend the first B passages' beams by their best next tokens.

        Summaries that end here are recorded. The tensor of log-probabilities that is passed in is overwritten.
        """
        config, passages = self._config, len(log_probabilities_BKV)
        tokens, ancestors, scores = (
            state[:passages] for state in (self.tokens_BKM, self.ancestors_BKM, self._scores_BK)
        )
        self._forbid(log_probabilities_BKV, tokens, phase)
        scores_BC, parents_BC, words_BC = _best_continuations(log_probabilities_BKV, scores)
        self.position += 1
        tokens_BCM = _pick(tokens, parents_BC).index_copy_(2, self.position, words_BC[..., None])
        ends_BC = (words_BC == config.end) | phase.last

        best_scores, going_on = scores_BC.masked_fill(ends_BC, -math.inf).topk(config.beams)
        scores.copy_(best_scores)
        tokens.copy_(_pick(tokens_BCM, going_on))
        ancestors.copy_(_pick(ancestors, parents_BC.gather(1, going_on)))
        ancestors.index_copy_(2, self.position, self._beam_numbers.expand(passages, -1)[..., None])
        # Only a candidate that would have stayed in the beam may finish.
        self._finish(scores_BC.masked_fill(~ends_BC, -math.inf)[:, : config.beams], tokens_BCM, scores[:, 0])

    def _forbid(self, log_probabilities_BKV: Tensor, tokens_BKM: Tensor, phase: Phase) -> None:
        """Set to minus infinity the log-probabilities of the tokens that the settings forbid at this step."""
        if phase.forced is not None:
            log_probabilities_BKV.fill_(-math.inf)[..., phase.forced].zero_()
            return
        log_probabilities_BKV[..., self._config.end].masked_fill_(
            self.position + 1 < self._config.min_length, -math.inf
        )
        if 0 < (size := self._config.no_repeat) <= self._config.max_length:
            runs = tokens_BKM.unfold(2, size, 1)
            latest = (self.position + torch.arange(2 - size, 1, device=runs.device)).clamp(min=0)
            repeats = (runs[..., :-1] == tokens_BKM[:, :, None, latest]).all(-1) & (runs[..., -1] >= 0)
            penalties = torch.zeros_like(repeats, dtype=torch.float32).masked_fill_(repeats, -math.inf)
            log_probabilities_BKV.scatter_add_(2, runs[..., -1].clamp(min=0), penalties)

    def _finish(self, ending_BK: Tensor, tokens_BCM: Tensor, leading_B: Tensor) -> None:
        """Record the summaries that end at this step, and mark the passages whose search is done."""
        config, passages = self._config, len(ending_BK)
        finished, best, done = (state[:passages] for state in (self._finished_scores_BK, self.best_BM, self.done_B))
        penalty = (self.position.double() ** config.length_penalty).float()
        ending_BK = (ending_BK / penalty).masked_fill(done[:, None], -math.inf)
        top, which = ending_BK.max(1, keepdim=True)
        best.copy_(torch.where(top > finished[:, :1], _pick(tokens_BCM, which)[:, 0], best))
        finished.copy_(torch.cat([finished, ending_BK], 1).topk(config.beams).values)

        # Scores only fall, so no beam can finish above this.
        ceiling = leading_B / (
            (config.max_length - 1) ** config.length_penalty if config.length_penalty > 0 else penalty
        )
        # `generate` goes on until all K summaries are settled. The best one may be so long before.
        done |= ceiling <= finished[:, 0]
        if config.early_stopping is True:
            done |= finished[:, -1] > -math.inf
        elif config.early_stopping is False:
            done |= leading_B / penalty <= finished[:, -1]


def _pick(rows_BKM: Tensor, which_BC: Tensor) -> Tensor:
    return rows_BKM.gather(1, which_BC[..., None].expand(-1, -1, rows_BKM.shape[2]))


def _best_continuations(log_probabilities_BKV: Tensor, scores_BK: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scores, parent beams and next tokens of each passage's C best beam extensions, for C = 2 * beams.

    The C best lie in the C groups of words with the best maxima, and a maximum costs far less than a top-k.
    """
    passages, beams, words = log_probabilities_BKV.shape
    groups_of_a_beam, candidates = words // WORD_GROUP, 2 * beams
    maxima = log_probabilities_BKV.unflatten(2, (-1, WORD_GROUP)).amax(-1) + scores_BK[..., None]
    groups = maxima.flatten(1).topk(min(candidates, beams * groups_of_a_beam)).indices
    members = _pick(log_probabilities_BKV.view(passages, -1, WORD_GROUP), groups)
    scores, places = (members + scores_BK.gather(1, groups // groups_of_a_beam)[..., None]).flatten(1).topk(candidates)
    chosen = groups.gather(1, places // WORD_GROUP) * WORD_GROUP + places % WORD_GROUP
    return scores, chosen // words, chosen % words

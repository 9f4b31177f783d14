"""This module measures how much each word of a model's input mattered to its answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from recam.models.tokenize.tokens import PlainTokenizer
from recam.systems.pipeline import Pipeline
from recam.systems.processor import EncodedQuestion


@dataclass(frozen=True)
class Word:
    text: str  # with the space before it
    salience: float  # its share of the whole input's


def salient_words(stage: Pipeline, encoding: EncodedQuestion, option: int) -> list[Word]:
    """Return the words of a model's input, each with its share in the score of `option`.

    A word's share is the norm of the loss's gradient at its tokens' embeddings. The stage's runtime must be
    differentiable.
    """
    table, lookups = stage.model.embeddings.weight, []

    def watch(module: nn.Module, arguments: tuple[Tensor, ...], vectors: Tensor) -> None:
        if isinstance(module, nn.Embedding) and module.weight is table:
            lookups.append((arguments[0], vectors.requires_grad_()))

    with nn.modules.module.register_module_forward_hook(watch), torch.enable_grad():
        loss = stage.loss(replace(encoding, question=replace(encoding.question, label=option)))
    read = lookups if stage.processor.reads_continuations else lookups[:1]  # later ones are a decoder's or the options'
    gradients = torch.autograd.grad(loss, [vectors for _, vectors in read])
    tokenizer, tokens, sizes = stage.model.tokenizer, [], []
    for (ids, _), gradient in zip(read, gradients, strict=True):
        first = 1 if tokenizer.is_control(int(ids.flatten()[0])) else 0  # a start token is no word
        tokens += ids.flatten().tolist()[first:]
        sizes += gradient.double().norm(dim=-1).flatten().tolist()[first:]  # in fp32, tiny squares round to 0
    return _by_word(tokenizer, tokens, sizes)


def _by_word(tokenizer: PlainTokenizer, ids: Sequence[int], sizes: Sequence[float]) -> list[Word]:
    """Join tokens into words, add up their `sizes`, and scale the sums so that they total 1."""
    words: list[Word] = []
    carried, in_word = 0.0, False
    for token, piece, size in zip(ids, tokenizer.pieces(ids), sizes, strict=True):
        if token in tokenizer.opening + tokenizer.closing:
            continue
        if tokenizer.is_control(token):  # the gap, which is no word of the user's
            words.append(Word(" _____", 0))
        elif not piece:  # a part of a character
            carried += size
            continue
        elif in_word and piece[0].isalnum():
            words[-1] = Word(words[-1].text + piece, words[-1].salience + carried + size)
        else:
            words.append(Word(piece, carried + size))
        carried, in_word = 0, not tokenizer.is_control(token) and (piece[-1].isalnum() or piece.isspace())
    total = sum(word.salience for word in words) or 1
    return [replace(word, salience=word.salience / total) for word in words]

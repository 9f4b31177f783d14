"""Build tiny models with random weights, and tokenizers learnt from the bundled sample."""

import json
from importlib.resources import files

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

POSITIONS = 128
SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}
SAMPLE = [
    json.loads(line)
    for name in ("train.jsonl", "dev.jsonl")
    for line in files("recam").joinpath("sample", name).read_text().splitlines()
]
# The right options occur often enough to become one token each, while many wrong ones stay several.
CORPUS = [
    text
    for row in SAMPLE
    for text in [row["article"], *[row["question"].replace("@placeholder", row[f"option_{row['label']}"])] * 4]
] + [" red green blue black white"] * 20


def save(model_class, config, tokenizer, folder):
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def roberta(folder):
    tokenizer = byte_tokenizer()
    config = hf.RobertaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=POSITIONS + 2, initializer_range=0.2, **SHAPE
    )
    return save(hf.RobertaForMaskedLM, config, tokenizer, folder)


def modernbert(folder):
    tokenizer = byte_tokenizer()
    ids = {"bos_token_id": 0, "cls_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": POSITIONS, "local_attention": 16}
    config = hf.ModernBertConfig(initializer_range=0.2, **ids, **sizes, **SHAPE)
    return save(hf.ModernBertForMaskedLM, config, tokenizer, folder)


def gpt2(folder):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)  # which adds no token
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2 * POSITIONS}
    config = hf.GPT2Config(vocab_size=len(tokenizer), initializer_range=0.2, bos_token_id=0, eos_token_id=2, **shape)
    return save(hf.GPT2LMHeadModel, config, tokenizer, folder)


def byte_tokenizer():
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, special_tokens=list(special.values()), initial_alphabet=alphabet)
    backend.train_from_iterator(CORPUS, trainer)
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def bert(folder):
    tokenizer = wordpiece_tokenizer()
    config = hf.BertConfig(vocab_size=len(tokenizer), max_position_embeddings=POSITIONS, initializer_range=0.2, **SHAPE)
    return save(hf.BertForMaskedLM, config, tokenizer, folder)


def electra(folder):
    tokenizer = wordpiece_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "embedding_size": 16, "max_position_embeddings": POSITIONS}
    return save(hf.ElectraForPreTraining, hf.ElectraConfig(initializer_range=0.2, **sizes, **SHAPE), tokenizer, folder)


def wordpiece_tokenizer():
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    special["mask_token"] = "[MASK]"
    words = sorted({word for text in CORPUS for word in text.lower().split() if word.isalpha()})
    letters = [prefix + chr(code) for prefix in ("", "##") for code in range(33, 127)]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys([*special.values(), *letters, *words]))}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def sentencepiece_tokenizer(*more_special):
    words = sorted({f"▁{word}" for text in CORPUS for word in text.split()})
    vocabulary = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>", *more_special)]
    vocabulary += [(piece, -5.0) for piece in [*words, "▁", *map(chr, range(33, 127))]]
    backend = Tokenizer(models.Unigram(vocabulary, unk_id=2))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=list(more_special), **special)


def t5(folder):
    tokenizer = sentencepiece_tokenizer("<extra_id_0>", "<extra_id_1>")
    tokenizer.model_max_length = 2 * POSITIONS
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **shape)
    return save(hf.T5ForConditionalGeneration, config, tokenizer, folder)


def vectors(folder):
    """Save a spaCy pipeline with a random vector for each word of the sample, and return its folder."""
    import spacy

    pipeline = spacy.blank("en")
    for word in sorted({word for text in CORPUS for word in text.split()}):
        pipeline.vocab.set_vector(word, np.random.default_rng(list(word.encode())).normal(size=8).astype("f"))
    pipeline.to_disk(folder)
    return folder


def pegasus(folder):
    """Save a narrow and shallow model with Pegasus-XSum's architecture and search, and return its folder."""
    tokenizer = sentencepiece_tokenizer()
    stacks = {
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
    }
    config = hf.PegasusConfig(
        vocab_size=len(tokenizer),
        d_model=32,
        max_position_embeddings=POSITIONS,
        activation_function="relu",
        scale_embedding=True,
        init_std=0.5,
        **stacks,
    )
    save(hf.PegasusForConditionalGeneration, config, tokenizer, folder)
    hf.GenerationConfig(
        num_beams=8,
        length_penalty=0.6,
        max_length=10,
        decoder_start_token_id=0,
        pad_token_id=0,
        eos_token_id=1,
        forced_eos_token_id=1,
    ).save_pretrained(folder)
    return folder

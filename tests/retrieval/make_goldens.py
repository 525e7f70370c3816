"""Records what sentence-transformers and transformers give for tiny random models and two trained
ones, and what llama.cpp's converter makes of the tiny ones.

usage: PYTHONPATH=.:tests/models:LLAMA_CPP:LLAMA_CPP/gguf-py python tests/retrieval/make_goldens.py
"""

import gzip
import json
import tempfile
from pathlib import Path

import conversion
import gguf
import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from retrieval_models import DATA, EMBEDDERS, QUERY, RERANKERS, TEXTS, weights_of
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import normalizers, pre_tokenizers, processors

CORPUS = [QUERY, TEXTS[0], TEXTS[2], TEXTS[3][:5], TEXTS[5][:40], TEXTS[6], "yes\nno\n" * 9] * 3
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
RULES = {"ﬁ": "fi", "\u200b": " ", "\u00ad": "", "i\u0308": "ï", "\t": " ", "\r": " ", "\n": " "}
RULES |= {"\u00a0": " "} | {chr(ord(letter) + 0xFEE0): letter for letter in "FUL"}


def word_piece(folder, lowercase):
    trained = tokenizers.BertWordPieceTokenizer(lowercase=lowercase)
    trained.train_from_iterator(CORPUS, vocab_size=200, show_progress=False)
    return transformers.BertTokenizer(vocab=trained.get_vocab(), do_lower_case=lowercase)


def unigram(folder, collapses):
    """XLM-RoBERTa's, with rules of its own in place of NFKC's 240 KB."""

    def codes(text):
        return " ".join(f"{ord(character):X}" for character in text)

    (folder / "rules").write_text("".join(f"{codes(a)}\t{codes(b)}\n" for a, b in RULES.items()))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=folder / "sentencepiece.bpe",
        vocab_size=120,
        hard_vocab_limit=False,
        normalization_rule_tsv=folder / "rules",
        minloglevel=2,
    )
    proto = ModelProto.FromString((folder / "sentencepiece.bpe.model").read_bytes())
    vocab = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    vocab += [(piece.piece, piece.score) for piece in proto.pieces[3:]] + [("<mask>", 0.0)]
    own = tokenizers.Tokenizer(tokenizers.models.Unigram(vocab, 3))
    own.normalizer = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
    own.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    if collapses:  # As transformers 4 saved it.
        spaces = normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
        steps = [own.normalizer, normalizers.Strip(left=False, right=True), spaces]
        own.normalizer, own.pre_tokenizer = normalizers.Sequence(steps), pre_tokenizers.Metaspace()
    own.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    names = {"bos": "<s>", "eos": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}
    special = {f"{name}_token": token for name, token in names.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, **special)


def byte_level(folder, adds_eos):
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(QWEN_WORDS), "isolated")
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    own.pre_tokenizer = pre_tokenizers.Sequence([words, bytes_])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    own.train_from_iterator(CORPUS, trainer)
    if adds_eos:
        own.post_processor = processors.TemplateProcessing(
            "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, eos_token="<|endoftext|>", pad_token="<|endoftext|>"
    )


BERT = {"num_attention_heads": 4, "max_position_embeddings": 512, "num_labels": 1}
XLMR = {"num_attention_heads": 2, "max_position_embeddings": 514, "num_labels": 1}
XLMR |= {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
QWEN = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "pad_token_id": 0}
QWEN |= {"max_position_embeddings": 1024}
MODELS = {
    "bert-mean": ("BertModel", BERT, word_piece, True),
    "bert-rank": ("BertForSequenceClassification", BERT, word_piece, False),
    "xlmr-cls": ("XLMRobertaModel", XLMR, unigram, False),
    "xlmr-rank": ("XLMRobertaForSequenceClassification", XLMR, unigram, True),
    "qwen3-last": ("Qwen3Model", QWEN, byte_level, True),
    "qwen3-mean": ("Qwen3Model", QWEN, byte_level, True),
    "qwen3-rank": ("Qwen3ForCausalLM", QWEN, byte_level, False),
    "qwen3-classifier": ("Qwen3ForSequenceClassification", QWEN, byte_level, False),
}


def save_model(name, folder):
    kind, settings, make_tokenizer, variant = MODELS[name]
    tokenizer = make_tokenizer(folder, variant)
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(vocab_size=len(tokenizer), **SIZES, **settings))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if name in EMBEDDERS:
        mode = name.split("-")[1].replace("last", "lasttoken")
        modules = [Transformer(str(folder)), Pooling(128, mode), Normalize()]
        SentenceTransformer(modules=modules).save(str(folder), create_model_card=False)
    shapes = {key: value.shape for key, value in load_file(folder / "model.safetensors").items()}
    save_file(weights_of(shapes), folder / "model.safetensors", {"format": "pt"})
    return tokenizer, shapes


def convert(folder, source):
    """The metadata, and which rows of which saved tensor each of the GGUF's tensors is."""
    kind = json.loads((folder / "config.json").read_text())["architectures"][0]
    converter = conversion.get_model_class(kind.replace("Qwen3Model", "Qwen3ForCausalLM"))
    # It knows a pre-tokenizer only by the hash of a published vocabulary's tokens.
    converter.get_vocab_base_pre = lambda *_: "qwen2" if "Qwen" in kind else "bert-bge"
    converter(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf").write()
    reader = gguf.GGUFReader(folder / "model.gguf")
    fields = {key: field.contents() for key, field in reader.fields.items()}
    origins = {
        row.tobytes(): (name, index)
        for name, values in source.items()
        for index, row in enumerate(np.atleast_2d(values))
    }
    tensors = {}
    for tensor in reader.tensors:
        found = [origins[row.tobytes()] for row in np.atleast_2d(tensor.data)]
        origin, rows = found[0][0], [index for _, index in found]
        whole = rows == list(range(len(np.atleast_2d(source[origin]))))
        tensors[tensor.name] = origin, None if whole else rows, tensor.data.shape
    metadata = {key: value for key, value in fields.items() if not key.startswith("GGUF.")}
    return {"metadata": metadata, "tensors": tensors}


def qwen_logits(name, folder, tokenizer, prompt):
    model = getattr(transformers, MODELS[name][0]).from_pretrained(folder)
    for text in TEXTS:
        ids = tokenizer(prompt.format(query=QUERY, document=text), return_tensors="pt").input_ids
        logits = model(ids).logits[0]
        if name == "qwen3-rank":
            logits = logits[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])]
        yield float(logits[1] - logits[0])


def cross_encoder_logits(folder):
    pairs = [(QUERY, text) for text in TEXTS]
    return CrossEncoder(str(folder)).predict(pairs, activation_fn=torch.nn.Identity()).tolist()


def embeddings(model):
    return SentenceTransformer(str(model)).encode(TEXTS).astype(float).round(6).tolist()


def save(name, golden):
    (DATA / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(golden).encode(), mtime=0))


def main():
    torch.set_grad_enabled(False)
    for name in EMBEDDERS + RERANKERS:
        with tempfile.TemporaryDirectory() as temporary:
            # The converter knows Qwen3-Reranker by its folder's name.
            folder = Path(temporary) / name.replace("qwen3-rank", "Qwen3-Reranker")
            folder.mkdir()
            tokenizer, shapes = save_model(name, folder)
            golden = {"shapes": shapes, "tokens": tokenizer(TEXTS).input_ids}
            golden["files"] = {
                str(path.relative_to(folder)): json.loads(path.read_text())
                for path in sorted(folder.rglob("*.json"))
            }
            if name != "qwen3-classifier":  # The converter has no place for its matrix.
                golden["gguf"] = convert(folder, weights_of(shapes))
            if name == "qwen3-rank":
                prompt = golden["gguf"]["metadata"]["tokenizer.chat_template.rerank"]
            if name in EMBEDDERS:
                golden["embeddings"] = embeddings(folder)
            elif name.startswith("qwen3"):
                golden["logits"] = list(qwen_logits(name, folder, tokenizer, prompt))
            else:
                golden["logits"] = cross_encoder_logits(folder)
            save(name, golden)
    pairs = [(QUERY, text) for text in TEXTS]
    scores = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2").predict(pairs).tolist()
    vectors = embeddings("sentence-transformers/all-MiniLM-L6-v2")
    save("trained", {"embeddings": vectors, "scores": scores})


if __name__ == "__main__":
    main()

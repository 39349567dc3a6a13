"""A tiny random checkpoint of each kind of embedder and reranker, and what sentence-transformers gives."""

import json

import numpy as np
import torch
import transformers
from family_models import random_model
from safetensors.torch import save_file
from tokenizers import pre_tokenizers

QUERY = "Where is the river?"
TEXTS = ["The river is here.", "a", "Río, река, 河 <pad> is  there", "yes no " * 5, "the river " * 250]
_WORDS = ["the", "river", "is", "here", "yes", "no"]
_LETTERS = sorted(set("".join([QUERY, *TEXTS]).lower()) - {" "})
_ENCODER = {"num_key_value_heads": 4, "max_position_embeddings": 40, "num_labels": 1}
_BERT = {**_ENCODER, "pad_token_id": 0}
_ROBERTA = {**_ENCODER, "pad_token_id": 1, "type_vocab_size": 1, "max_position_embeddings": 42}
_QWEN = {"head_dim": 32, "max_position_embeddings": 400, "num_labels": 1, "pad_token_id": 256}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 6, "num_hidden_layers": 6}
_GEMMA |= {"use_bidirectional_attention": True, "max_position_embeddings": 40, "pad_token_id": 1}
_CHAT = "{% for m in messages if m.role == 'user' %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
PAIR_CHAT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}<|im_end|>"
    "{% if add_generation_prompt %}answer:{% endif %}"
)


def _wordpiece():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS, *_LETTERS, *(f"##{c}" for c in _LETTERS)]
    return transformers.BertTokenizer({text: n for n, text in enumerate(tokens)}, model_max_length=40)


def _unigram():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in _WORDS), *_LETTERS, "<mask>"]
    return transformers.XLMRobertaTokenizer(vocab=[(text, -1.0) for text in pieces], model_max_length=40)


def _bytes(first=(), last=()):
    tokens = [*first, *sorted(pre_tokenizers.ByteLevel.alphabet()), *last, "ye", "yes", "no"]
    return {text: n for n, text in enumerate(tokens)}, [("y", "e"), ("ye", "s"), ("n", "o")]


def _roberta():
    vocabulary, merges = _bytes(("<s>", "<pad>", "</s>", "<unk>", "<mask>"))
    return transformers.RobertaTokenizer(vocabulary, merges, model_max_length=40)


def _qwen():
    markers = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return transformers.Qwen2Tokenizer(
        *_bytes(last=markers), extra_special_tokens=markers[1:], chat_template=_CHAT, padding_side="left"
    )


_AUTO, _SCORING = transformers.AutoModel, transformers.AutoModelForSequenceClassification
_DENSE = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
_LAST = [("Pooling", {"word_embedding_dimension": 64, "pooling_mode": "lasttoken"}), ("Normalize", None)]
_GEMMA_STEPS = [
    ("Pooling", {"word_embedding_dimension": 64, "pooling_mode": "mean"}),
    ("Dense", {"in_features": 64, "out_features": 96, **_DENSE}),
    ("Dense", {"in_features": 96, "out_features": 64, **_DENSE}),
    ("Normalize", None),
]
_GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "default", "rope_theta": 500.0},
}
# By name: the model type, its class, its settings, its tokenizer, and the steps after the model.
KINDS = {
    "bert-reranker": ("bert", _SCORING, _BERT, _wordpiece, None),
    "bert-with-unigram": ("bert", _AUTO, _ENCODER | {"pad_token_id": 1}, _unigram, None),
    "roberta": ("roberta", transformers.AutoModelForMaskedLM, _ROBERTA, _roberta, None),
    "roberta-reranker": ("roberta", _SCORING, _ROBERTA, _roberta, None),
    "xlm-roberta": ("xlm-roberta", _AUTO, _ROBERTA, _unigram, None),
    "xlm-roberta-reranker": ("xlm-roberta", _SCORING, _ROBERTA, _unigram, None),
    "qwen3-embedding": ("qwen3", _AUTO, _QWEN, _qwen, _LAST),
    "qwen3-reranker": ("qwen3", transformers.AutoModelForCausalLM, _QWEN, _qwen, None),
    "qwen3-classifier-reranker": ("qwen3", _SCORING, _QWEN, _qwen, None),
    "gemma": ("gemma3_text", _AUTO, _GEMMA | {"rope_parameters": _GEMMA_ROPE}, _roberta, _GEMMA_STEPS),
}


def save_steps(folder, steps):
    listed = [{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for n, (kind, config) in enumerate(steps, 1):
        place = folder / f"{n}_{kind}"
        listed.append({"name": str(n), "path": place.name, "type": f"sentence_transformers.models.{kind}"})
        place.mkdir(exist_ok=True)
        if config:
            (place / "config.json").write_text(json.dumps(config))
        if kind == "Dense":
            weight = np.random.RandomState(n).normal(0, 0.2, (config["out_features"], config["in_features"]))
            save_file({"linear.weight": torch.from_numpy(weight).float()}, place / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))


def save(name, parent):
    model_type, kind, settings, tokenizer, steps = KINDS[name]
    model, folder = random_model(model_type, kind, **settings), parent / name
    if "roberta" in model_type:  # as in trained models, where this row gets no gradient
        model.base_model.embeddings.position_embeddings.weight[1] = 0
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if name == "qwen3-reranker":
        (folder / "chat_template.jinja").write_text(PAIR_CHAT)
    if name == "qwen3-classifier-reranker":  # which reads the bare texts
        (folder / "chat_template.jinja").unlink()
    if steps:
        save_steps(folder, steps)
    return folder


def wanted(folder, ranks, texts=TEXTS):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if not ranks:
        return SentenceTransformer(str(folder), device="cpu").encode(texts)
    model = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity())
    return model.predict([(QUERY, text) for text in texts])


def found(engine, ranks, texts=TEXTS):
    return engine.score(QUERY, texts) if ranks else engine.embed(texts)

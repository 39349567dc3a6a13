"""Compare embedders and rerankers with sentence-transformers, from the files of both converters.

    PYTHONPATH=tests:$SOURCE:$SOURCE/gguf-py python tests/families/embedders.py [NAME...]

It needs llama-cpp-python, and llama.cpp's folder as SOURCE. A NAME is a model on the Hub, which converts to
Q8_0. Without any, the tiny random models convert to F32. The figure is the mean cosine of the vectors, or the
largest difference of the scores. llama.cpp gets qbench's token ids.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import conversion
import embedder_models
import gguf
import numpy as np
from huggingface_hub import snapshot_download
from llama_cpp_runner import run_in_llama_cpp

import qbench
from qbench._quantizer.prompts import _QWEN_PROMPT

TEXTS = [
    "The longest river in Europe rises north-west of Moscow, and runs 3,531 km to the Caspian Sea.",
    "Der schnelle braune Fuchs springt über den faulen Hund.",
    "Волга впадает в Каспийское море.",
    "Δέκα χώρες βρέχει αυτό το ποτάμι.",
    "信濃川は日本で最も長い川です。",
    "长江是亚洲最长的河流。",
    "한강은 서울을 가로질러 흐른다.",
    "يمر نهر النيل بالقاهرة.",
    "गंगा हिमालय से निकलती है।",
    "แม่น้ำเจ้าพระยาไหลผ่านกรุงเทพ",
    "\ufb01ne \uff21\uff22 café  🙂",
    "Boats carry grain and timber down the river in summer. " * 60,
]


def convert_with_llama_cpp(folder, path, format, is_tiny):
    name = conversion.ModelBase.load_hparams(folder, False)["architectures"][0]
    name = name.replace("RobertaForMaskedLM", "RobertaModel")  # which it knows only without that head
    kind = gguf.LlamaFileType.ALL_F32 if format == "f32" else gguf.LlamaFileType.MOSTLY_Q8_0
    converter = conversion.get_model_class(name)(folder, kind, path, sentence_transformers_dense_modules=True)
    converter.model_tensors = {
        key: each for key, each in converter.model_tensors.items() if "lm_head." not in key or "Qwen" in name
    }
    if is_tiny and "unigram" not in folder.name:  # it takes only the tokenizers that it knows
        converter.get_vocab_base_pre = lambda _: "gpt-2"
        if "Gemma" in name:
            converter.set_vocab = converter._set_vocab_gpt2
    converter.write()


def in_llama_cpp(path, ranks, texts):
    embedder = qbench.Engine(path)._embedder
    pairs = [[embedder_models.QUERY] * ranks + [text] for text in texts]
    rows = np.concatenate(
        [run_in_llama_cpp(path, embedder._encoding.encode(*each)[0], 0, pooled=True) for each in pairs]
    )
    return rows if not ranks else np.log(rows[:, 0] / rows[:, 1]) if rows.shape[1] == 2 else rows[:, 0]


def figure(found, wanted):
    if wanted.ndim == 1:
        return f"{np.abs(found - wanted).max():.2g}"
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(wanted, axis=1)
    return f"{((found * wanted).sum(1) / lengths).mean():.5f}"


def compare(name, work):
    is_tiny, ranks = name in embedder_models.KINDS, "reranker" in name or "cross-encoder" in name
    format, texts = ("f32", embedder_models.TEXTS) if is_tiny else ("q8_0", TEXTS)
    texts = [text.replace("<pad>", "") for text in texts]  # which llama.cpp counts as a position
    patterns = ["*.json", "*.txt", "*.model", "model.safetensors"]
    folder = (
        embedder_models.save(name, work)
        if is_tiny
        else Path(snapshot_download(name, allow_patterns=patterns))
    )
    if name == "qwen3-reranker":  # llama.cpp's converter always writes Qwen's own prompt
        template = _QWEN_PROMPT.format(
            query="{{ messages[0].content }}", document="{{ messages[1].content }}"
        )
        (folder / "chat_template.jinja").write_text(template + "\n")
    wanted, ours, theirs = embedder_models.wanted(folder, ranks, texts), work / "a.gguf", work / "b.gguf"
    qbench.quantize_model(str(folder), ours, format=format)
    cells = [figure(embedder_models.found(qbench.Engine(ours), ranks, texts), wanted)]
    cells.append(figure(in_llama_cpp(ours, ranks, texts), wanted))
    try:
        convert_with_llama_cpp(folder, theirs, format, is_tiny)
    except Exception as error:
        return [*cells, f"not converted: {error!r:.80}"]
    try:
        return [*cells, figure(embedder_models.found(qbench.Engine(theirs), ranks, texts), wanted)]
    except ValueError as error:
        return [*cells, f"refused: {error}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("Our file in qbench and in llama.cpp, and llama.cpp's file in qbench")
    for name in sys.argv[1:] or embedder_models.KINDS:
        with tempfile.TemporaryDirectory() as work:
            print(f"| {name} |", *(f"{cell} |" for cell in compare(name, Path(work))), flush=True)

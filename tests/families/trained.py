"""Convert a trained language model, and compare the file with transformers in qbench and in llama.cpp.

    PYTHONPATH=tests python tests/families/trained.py MODEL [FORMAT...]

The text is a chat's prompt and transformers' greedy answer. It needs llama-cpp-python.
"""

import sys
import tempfile
from pathlib import Path

import llama_cpp
import torch
import transformers
from llama_cpp_runner import run_in_llama_cpp
from oracle import nmse

import qbench
from qbench.nn import load_gguf, load_tokenizer

CHAT = [{"role": "user", "content": "Explain in a paragraph why the sky is blue at 12:30, but red at dusk."}]
ANSWER = 64


def report(runner, logits, wanted):
    ours, theirs = torch.as_tensor(logits).double().log_softmax(-1), wanted.double().log_softmax(-1)
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    same = (ours.argmax(-1) == theirs.argmax(-1)).sum()
    error = nmse(torch.as_tensor(logits).numpy(), wanted.numpy())
    print(f"  {runner}: NMSE {error:.1e}, KL {divergence:.1e}, same top token {same} of {len(wanted)}")


@torch.no_grad()
def main(name, *formats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    exact = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    ids = exact.generate(torch.tensor([prompt]), max_new_tokens=ANSWER, do_sample=False)
    wanted, answer = exact(ids).logits[0], ids[0, len(prompt) :].tolist()
    logprobs = wanted.log_softmax(-1)[range(len(prompt) - 1, len(wanted) - 1), answer]
    del exact
    for format in formats or ("f32", "q8_0"):
        with tempfile.TemporaryDirectory() as folder:
            qbench.quantize_model(name, path := Path(folder, "model.gguf"), format=format)
            print(format)
            assert (
                load_tokenizer(path).apply_chat_template(CHAT, add_generation_prompt=True).input_ids == prompt
            )
            vocabulary = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
            assert vocabulary.tokenize(text.encode(), add_bos=False, special=True) == prompt
            report(
                "load_gguf, fuse=False", load_gguf(path, precision="float", fuse=False)(ids).logits[0], wanted
            )
            report("load_gguf", load_gguf(path)(ids).logits[0], wanted)
            report("llama.cpp", run_in_llama_cpp(path, ids[0].tolist(), len(prompt)), wanted)
            (found,) = qbench.Engine(path).generate([CHAT], max_tokens=ANSWER, logprobs=True)
            same = [*(a == b for a, b in zip(found.tokens, answer, strict=False)), False].index(False)
            apart = max((torch.tensor(found.logprobs[:same]) - logprobs[:same]).abs(), default=0)
            print(f"  Engine: the first {same} of {len(answer)} tokens, with logprobs within {apart:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Running a file in llama.cpp, by token ids."""

import ctypes

import numpy as np


def run_in_llama_cpp(path, ids, prompt, *, pooled=False, adapter=None):
    """The logits of a prompt of so many tokens, and then of each further one. Or the pooled embedding."""
    import llama_cpp as api
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    api.llama_backend_init()
    model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    assert model, f"llama.cpp refuses {path}"
    options = api.llama_context_default_params()
    options.n_ctx, options.embeddings = max(256, len(ids)), pooled
    options.n_threads = options.n_threads_batch = 1
    options.type_k = options.type_v = api.GGML_TYPE_F32
    options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context, batch, found = (
        api.llama_init_from_model(model, options),
        api.llama_batch_init(len(ids), 0, 1),
        [],
    )
    if adapter:
        assert (lora := api.llama_adapter_lora_init(model, bytes(adapter))), f"llama.cpp refuses {adapter}"
        assert not api.llama_set_adapters_lora(context, (type(lora) * 1)(lora), 1, (ctypes.c_float * 1)(1))
    for places in [range(len(ids))] if pooled else [range(prompt), *([n] for n in range(prompt, len(ids)))]:
        batch.n_tokens = len(places)
        for n, place in enumerate(places):
            batch.token[n], batch.pos[n], batch.n_seq_id[n], batch.logits[n] = ids[place], place, 1, True
            batch.seq_id[n][0] = 0
        assert not api.llama_decode(context, batch)
        if pooled:
            ranks = api.llama_pooling_type(context) == api.LLAMA_POOLING_TYPE_RANK
            size = (api.llama_model_n_cls_out if ranks else api.llama_model_n_embd)(model)
            found.append(api.llama_get_embeddings_seq(context, 0)[:size])
        else:
            size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
            found += [api.llama_get_logits_ith(context, n)[:size] for n in range(len(places))]
    api.llama_batch_free(batch)
    api.llama_free(context)
    api.llama_model_free(model)
    return np.array(found, np.float32)

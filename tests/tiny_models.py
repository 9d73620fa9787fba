"""Small random checkpoints, with transformers as the reference for their logits."""

import copy

import gguf
import numpy as np
import torch
import transformers

import realizar_jax as rj

SHAPE = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5],
    "long_factor": [1.5, 2.0, 4.0, 6.0, 7.0, 8.0],
}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 10}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "num_attention_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "head_dim": 32, "rms_norm_eps": 1e-5}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN, "hidden_size": 128}),
    "qwen3-window": (
        "qwen3",
        {"head_dim": 16, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "gpt2": ("gpt2", {"n_inner": None, "n_ctx": 256, "num_attention_heads": 4}),
    "phi": (
        "phi",
        {"hidden_size": 160, "num_attention_heads": 2, "intermediate_size": 640, "partial_rotary_factor": 0.4},
    ),
    "phi3": ("phi3", {"sliding_window": 11, "num_attention_heads": 4}),
    "phi3-longrope": (
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32, "num_attention_heads": 4},
    ),
    "mistral": ("mistral", {"sliding_window": 13, "head_dim": 16}),
    "mixtral": ("mixtral", {"num_local_experts": 12, "intermediate_size": 32}),
    "gemma": ("gemma", {"head_dim": 32, "num_attention_heads": 4}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA3_ROPE}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    "qwen3-next": ("qwen3_next", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}),
}
# What llama.cpp's converter drops from these.
LOST_IN_GGUF = {
    "mistral": {"sliding_window": 13},
    "qwen3-window": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
}


def tiny_model(variant, *, seed=0, **overrides):
    """A float32 transformers model of one of `VARIANTS`. Overrides are config fields.

    Norms and biases are random and the matrices have unit gain, so a fault anywhere moves the logits.
    """
    model_type, fields = VARIANTS[variant]
    fields = copy.deepcopy({**SHAPE, **fields, **overrides})
    if model_type == "gpt2":
        del fields["num_key_value_heads"], fields["intermediate_size"]
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # A norm's scale starts at one, or at zero where the model adds the one itself.
            mean = weight.mean().item() if "norm" in name or "ln_" in name else -2.0 if "A_log" in name else 0.0
            weight.normal_(mean, weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3, generator=generator)
    return model.eval()


def save_tiny(folder, variant, **options):
    """Save `tiny_model(variant, **options)` as a SafeTensors folder with no tokenizer, and return the model."""
    model = tiny_model(variant, **options)
    model.save_pretrained(folder)
    return model


def reference_logits(model, tokens):
    """transformers' logits for tokens `[B, T]`."""
    with torch.no_grad():
        return model(torch.as_tensor(np.array(tokens), dtype=torch.long)).logits.numpy()


def relative_error(actual, expected):
    """The largest difference, as a share of the largest expected value."""
    return float(np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max())


def gguf_contents(model):
    """The metadata and float32 tensors of a transformers model by llama.cpp's conventions, with no tokenizer."""
    config = model.config
    family, rope = config.model_type, config.rope_parameters
    head_size = model.model.layers[0].self_attn.head_dim
    metadata = {
        "general.architecture": family,
        f"{family}.block_count": config.num_hidden_layers,
        f"{family}.context_length": config.max_position_embeddings,
        f"{family}.embedding_length": config.hidden_size,
        f"{family}.feed_forward_length": config.intermediate_size,
        f"{family}.attention.head_count": config.num_attention_heads,
        f"{family}.attention.head_count_kv": config.num_key_value_heads,
        f"{family}.attention.key_length": head_size,
        f"{family}.attention.value_length": head_size,
        f"{family}.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        f"{family}.rope.freq_base": float(rope["rope_theta"]),
    }
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = {}
    for name, weight in model.named_parameters():
        values = weight.detach().numpy().copy()
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            head, within = np.divmod(np.arange(len(values)), head_size)
            values = values[head * head_size + within % 2 * (head_size // 2) + within // 2]
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    return metadata, tensors


def write_gguf(path, metadata, tensors, *, matrix_type="F32", types=None, **writer_options):
    """Write with the `gguf` package. Matrices take `matrix_type`, unless `types` names another for a tensor."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **writer_options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[(types or {}).get(name, matrix_type if values.ndim == 2 else "F32")]
        writer.add_tensor(name, gguf.quantize(values, kind) if values.dtype == np.float32 else values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def packed_gguf(path, kind):
    """A Llama file with matrices of that type, and a transformers model with the values that `gguf` reads from them."""
    reference, packing = tiny_model("llama-biased").requires_grad_(False), gguf.GGMLQuantizationType[kind]
    write_gguf(path, *gguf_contents(reference), matrix_type=kind)
    for weight in reference.parameters():
        if weight.ndim == 2:
            weight.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), packing), packing)))
    return path, reference


def assert_matches_every_way(model, reference, tokens):
    """By prefill, in chunks that end inside a DeltaNet chunk, and token by token."""
    expected = reference_logits(reference, tokens)
    assert relative_error(rj.forward(model, tokens).logits, expected) < 1e-4
    for chunk in (tokens.shape[1] // 3, 1):
        cache = rj.init_cache(model, *tokens.shape)
        for start in range(0, tokens.shape[1], chunk):
            out = rj.forward(model, tokens[:, start : start + chunk], cache)
            assert relative_error(out.logits, expected[:, start : start + chunk]) < 1e-4
            cache = out.cache

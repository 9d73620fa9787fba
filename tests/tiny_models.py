"""Small random checkpoints, with transformers as the reference for their logits."""

import gguf
import numpy as np
import torch
import transformers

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
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "num_attention_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "head_dim": 32, "rms_norm_eps": 1e-5}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
}


def tiny_model(variant, *, seed=0, **overrides):
    """A float32 transformers model of one of `VARIANTS`. Overrides are config fields.

    Norms and biases are random and the matrices have unit gain, so a fault anywhere moves the logits.
    """
    model_type, fields = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(model_type, **{**SHAPE, **fields, **overrides})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            deviation = weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.3
            weight.normal_(1.0 if "norm" in name else 0.0, deviation, generator=generator)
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
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

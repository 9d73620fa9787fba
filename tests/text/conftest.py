import json

import pytest
import tokenizers
from tokenizers import decoders, normalizers, processors

from realizar_jax.text.from_folder import tokenizer_from_folder


@pytest.fixture(scope="session")
def smol(smollm2):
    return tokenizer_from_folder(smollm2)


@pytest.fixture(scope="session")
def smol_reference(smollm2):
    """Not AutoTokenizer, which replaces the split rule in this tokenizer.json with GPT-2's."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(smollm2)


@pytest.fixture(scope="session")
def save_llama_style(tmp_path_factory):
    """Saves a tiny SentencePiece tokenizer that adds BOS, laid out as Llama 2's is."""
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁a", "b"), ("▁", "▁")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", *map("".join, merges)]
    vocab = {token: index for index, token in enumerate(tokens)}

    def save(**config):
        folder = tmp_path_factory.mktemp("модель 1")
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
        backend.add_special_tokens(tokens[:3])
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
        backend.save(str(folder / "tokenizer.json"))
        defaults = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
        return folder

    return save


@pytest.fixture(scope="session")
def llama_style(save_llama_style):
    return tokenizer_from_folder(save_llama_style())

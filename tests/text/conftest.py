import json

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, normalizers, processors

from realizar_jax.text.from_folder import tokenizer_from_folder
from tests.text.samples import FAMILIES, train_byte_level, train_sentencepiece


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


@pytest.fixture(scope="session")
def byte_level_vocabulary():
    return train_byte_level()


@pytest.fixture(scope="session")
def save_family(tmp_path_factory, byte_level_vocabulary):
    """Saves a small tokenizer as a family's publisher does: in the older files, or as transformers saves it again."""
    vocab, merges = byte_level_vocabulary
    gemma = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    gemma |= {"add_dummy_prefix": False, "user_defined_symbols": ["<start_of_turn>", "<end_of_turn>", "\n", "▁▁"]}
    models = {"Llama": train_sentencepiece(), "Gemma": train_sentencepiece(**gemma)}

    def save(family, older=False):
        model_type, kind, config, added = FAMILIES[family]
        folder = tmp_path_factory.mktemp("модель 1")
        files = {"config.json": {"model_type": model_type}}
        if kind in models:
            (folder / "tokenizer.model").write_bytes(models[kind])
            size = sentencepiece.SentencePieceProcessor(model_proto=models[kind]).vocab_size()
        else:
            files["vocab.json"], size = vocab | {"<|endoftext|>": len(vocab)}, len(vocab) + 1
            (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), encoding="utf-8")
        if kind:
            config = config | {"tokenizer_class": f"{kind}Tokenizer"}
        if family == "phi-2":
            files["added_tokens.json"] = {token: size + rank for rank, token in enumerate(added)}
            files["special_tokens_map.json"] = {"pad_token": "<pad>"}
        elif added:
            entries = {size + rank: special(token) for rank, token in enumerate(added)}
            if family == "phi-3":
                entries = {index: entry | {"rstrip": index > size} for index, entry in entries.items()}
                entries[2] = special("</s>") | {"rstrip": True, "special": False}
                entries |= {0: special("<unk>"), 1: special("<s>")}
            config = config | {"added_tokens_decoder": entries}
        for name, content in (files | {"tokenizer_config.json": config}).items():
            (folder / name).write_text(json.dumps(content))
        if not older:
            from transformers import AutoTokenizer, Qwen3_5Tokenizer

            if family == "qwen3.5":  # Its class does not look for the older files.
                Qwen3_5Tokenizer(
                    files["vocab.json"], [tuple(merge.split(" ")) for merge in merges]
                ).backend_tokenizer.save(str(folder / "tokenizer.json"))
            AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
            if model_type in ("phi3", "mistral"):
                as_published(folder / "tokenizer.json")
        return folder

    return save


def special(token):
    return {"content": token, "special": True, "normalized": False}


def as_published(path):
    """These families' files mark spaces in the normalizer, whatever their config says."""
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None
    backend.save(str(path))

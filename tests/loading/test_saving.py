"""What `save` and `convert` write, read back by us, by transformers and by the `gguf` package."""

import errno
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import realizar_jax as rj
from realizar_jax.formats.tensor import PendingTensor
from realizar_jax.loading.presets import PRESETS
from realizar_jax.loading.saving import write
from realizar_jax.loading.synthetic import random_weights
from realizar_jax.weights.formats import FORMATS
from tests.tiny_models import (
    VARIANTS,
    gguf_contents,
    reference_logits,
    relative_error,
    save_tiny,
    tiny_model,
    write_gguf,
)

TOKENS = np.random.default_rng(0).integers(0, 96, (1, 70))


def pretrained(folder):
    reference, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return reference


def gguf_tensors(path):
    return {t.name: (t.tensor_type.name, t.shape.tolist(), t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


def assert_same_weights(first, second):
    assert first.config == second.config
    for name, weight in first.weights.items():
        np.testing.assert_array_equal(np.asarray(weight, np.float32), np.asarray(second.weights[name], np.float32))


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_transformers_loads_what_has_been_through_every_format(tmp_path, variant):
    reference, path = save_tiny(tmp_path / "first", variant), tmp_path / "first"
    for name in ("the model.gguf", "模型.apr", "последняя папка"):
        path = rj.convert(path, tmp_path / name)
        assert rj.describe(path).config == rj.describe(tmp_path / "first").config
    assert relative_error(reference_logits(pretrained(path), TOKENS), reference_logits(reference, TOKENS)) < 1e-5


def test_bare_rope_divisors_reach_transformers(tmp_path):
    reference = tiny_model("llama3")
    rj.convert(write_gguf(tmp_path / "m.gguf", *gguf_contents(reference)), tmp_path / "folder")
    actual = reference_logits(pretrained(tmp_path / "folder"), TOKENS)
    assert relative_error(actual, reference_logits(reference, TOKENS)) < 1e-5


@pytest.mark.parametrize("variant", ["gpt2", "phi3", "mixtral", "qwen3-next", "qwen3.5-moe"])
def test_a_packed_model_is_saved_as_it_is_and_computes_what_its_values_say(tmp_path, variant):
    save_tiny(tmp_path / "dense", variant)
    packed = rj.quantize(rj.load(tmp_path / "dense", precision="exact"), "Q4_K_M")
    first = rj.save(packed, tmp_path / "first.gguf")
    assert gguf_tensors(first) == gguf_tensors(rj.convert(tmp_path / "dense", tmp_path / "m.gguf", weights="Q4_K_M"))
    assert "Q5_0" in {kind for kind, *_ in gguf_tensors(first).values()}
    assert_same_weights(rj.load(first), packed)
    again = rj.save(rj.load(rj.save(rj.load(first), tmp_path / "m.apr")), tmp_path / "again.gguf")
    assert again.read_bytes() == first.read_bytes()
    expected = reference_logits(pretrained(rj.save(packed, tmp_path / "unpacked")), TOKENS)
    assert relative_error(rj.forward(packed, TOKENS).logits, expected) < 1e-4


def test_every_type_survives_gguf_to_apr_to_gguf(tmp_path):
    config = replace(PRESETS["tiny"], layers=5, ffn_width=256)
    types = [name for name in FORMATS if name in gguf.GGMLQuantizationType.__members__]
    matrices = [name for name, shape in config.weight_shapes().items() if len(shape) == 2]
    models = {name: random_weights(config, kind) for name, kind in zip(matrices, types, strict=False)}
    plain = random_weights(config, "F16")
    mixed = replace(plain, form=lambda n: models.get(n, plain).form(n), read=lambda n: models.get(n, plain).read(n))
    first = write(mixed, tmp_path / "first.gguf")
    assert {kind for kind, *_ in gguf_tensors(first).values()} == set(types)
    again = rj.save(rj.load(rj.convert(first, tmp_path / "m.apr")), tmp_path / "again.gguf")
    assert again.read_bytes() == first.read_bytes()


def test_smollm2_keeps_its_tokenizer_type_and_settings_for_generation(tmp_path, smollm2):
    folder = rj.convert(rj.convert(rj.convert(smollm2, tmp_path / "m.apr"), tmp_path / "m.gguf"), tmp_path / "folder")
    chat = [{"role": "user", "content": "Grüße, 世界 12345"}]
    expected, actual = (transformers.AutoTokenizer.from_pretrained(path) for path in (smollm2, folder))
    assert actual.apply_chat_template(chat) == expected.apply_chat_template(chat)
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    assert rj.describe(folder).config == rj.describe(smollm2).config


def test_weights_of_two_types_in_one_tensor_keep_their_values(tmp_path):
    save_tiny(tmp_path / "dense", "gpt2")
    model = rj.quantize(rj.load(tmp_path / "dense"), {"*.0.attention.v": "Q8_0", "*": "Q4_0"})
    with pytest.warns(UserWarning, match=r"3 weights, from layers\.0\.attention\.q on, are saved in float32"):
        assert_same_weights(rj.load(rj.save(model, tmp_path / "m.gguf")), model)


def test_a_config_that_its_family_cannot_express_is_refused(tmp_path):
    model = rj.random_model(replace(PRESETS["tiny"], logit_cap=3.0))
    with pytest.raises(rj.UnsupportedError, match="cannot say that logit_cap is 3"):
        rj.save(model, tmp_path / "m.gguf")
    assert not files_in(tmp_path)


@pytest.fixture(scope="module")
def speaking(smollm2):
    """A small model with a real tokenizer."""
    config = replace(PRESETS["tiny"], vocab_size=49152, width=32, layers=1, eos_tokens=(2,))
    return rj.random_model(config, weights="F16"), rj.load_tokenizer(smollm2)


@pytest.mark.parametrize("name", ["m.gguf", "m.apr", "folder", "folder/other.safetensors"])
def test_saving_over_the_source_loses_nothing(tmp_path, speaking, name):
    model, tokenizer = speaking
    path = rj.save(model, tmp_path / name, tokenizer=tokenizer)
    before = files_in(tmp_path)
    rj.convert(path, path)
    rj.save(rj.load(path), path)
    assert_same_weights(rj.load(path), model)
    assert rj.load_tokenizer(path).encode("Still here, 123") == tokenizer.encode("Still here, 123")
    assert files_in(tmp_path).keys() == before.keys()


@pytest.mark.parametrize("name", ["m.gguf", "m.apr", "folder"])
@pytest.mark.parametrize(
    ("failure", "seen"),
    [(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), rj.FileError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_what_was_there(tmp_path, monkeypatch, name, failure, seen):
    path = rj.save(rj.random_model("tiny"), tmp_path / name)
    before, original, written = files_in(tmp_path), PendingTensor.checked_bytes, []

    def fail_midway(tensor, size):
        written.append(tensor)
        if len(written) == 5:
            raise failure
        return original(tensor, size)

    monkeypatch.setattr(PendingTensor, "checked_bytes", fail_midway)
    with pytest.raises(seen):
        rj.save(rj.random_model(replace(PRESETS["tiny"], layers=1), seed=1), path)
    assert files_in(tmp_path) == before


def test_shards_give_way_and_other_files_stay(tmp_path):
    reference = tiny_model("llama")
    reference.generation_config.update(do_sample=True, temperature=0.3)
    reference.save_pretrained(tmp_path, max_shard_size="60KB")
    (tmp_path / "README.md").write_text("mine")
    rj.save(rj.load(tmp_path), tmp_path)
    assert {str(name) for name in files_in(tmp_path)} == {
        "README.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    again = pretrained(tmp_path)
    assert again.generation_config.temperature == 0.3
    np.testing.assert_array_equal(reference_logits(again, TOKENS), reference_logits(reference, TOKENS))


@pytest.mark.parametrize("name", ["", "second.safetensors"])
def test_a_config_that_belongs_to_something_else_is_kept(tmp_path, name):
    if name:
        save_tiny(tmp_path, "qwen2")
    else:
        (tmp_path / "config.json").write_text('{"learning_rate": 0.1}')
    before = files_in(tmp_path)
    with pytest.raises(rj.FileError, match=f"belongs to {'model.safetensors' if name else 'something else'}"):
        rj.save(rj.random_model("tiny"), tmp_path / name)
    assert files_in(tmp_path) == before


@pytest.fixture
def published(tmp_path, smollm2):
    """A folder as transformers saves it, with keys and files that we do not read."""
    folder = tmp_path / "published"
    reference = tiny_model("mistral", vocab_size=49152, hidden_size=32, attention_dropout=0.25)
    reference.generation_config.update(do_sample=True, temperature=0.3)
    reference.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm2 / name, folder / name)
    return folder


def settings_in(folder):
    files = files_in(folder).items()
    return {name: json.loads(data) for name, data in files if name.suffix == ".json"}


@pytest.mark.parametrize("overrides", [None, {"rms_norm_eps": 0.5}])
def test_a_published_folder_keeps_its_keys_and_tokenizer_files(published, overrides):
    before = settings_in(published)
    rj.convert(published, published, overrides=overrides)
    rj.save(rj.load(published), published, tokenizer=rj.load_tokenizer(published))
    config = transformers.AutoConfig.from_pretrained(published)
    assert (config.attention_dropout, config.rms_norm_eps) == (0.25, 0.5 if overrides else 1e-6)
    assert transformers.GenerationConfig.from_pretrained(published).temperature == 0.3
    assert all(settings_in(published)[name] == before[name] for name in before if "tokenizer" in name.name)


def test_a_new_folder_gets_the_publishers_tokenizer_files(tmp_path, published):
    folder = rj.convert(published, tmp_path / "new")
    assert (folder / "tokenizer_config.json").read_bytes() == (published / "tokenizer_config.json").read_bytes()


def test_a_second_file_of_weights_changes_no_other(published):
    before = files_in(published)
    rj.convert(published, published / "half.safetensors", weights="F16")
    assert files_in(published).items() > before.items()


@pytest.mark.filterwarnings("error")
def test_a_gguf_that_needs_overrides_keeps_its_tokenizer(tmp_path, published):
    path = rj.convert(published, tmp_path / "m.gguf", overrides={"sliding_window": None})
    with pytest.warns(UserWarning, match="llama.cpp will not run .* misses the activation$"):
        rj.save(rj.load(path, overrides={"sliding_window": 5, "hidden_act": "gelu"}), path)
    assert rj.load_tokenizer(path).encode("Still here") == rj.load_tokenizer(published).encode("Still here")


def test_a_tokenizer_can_be_left_out_or_come_from_elsewhere(tmp_path, published):
    bare = rj.convert(published, tmp_path / "bare.apr", tokenizer=False)
    with pytest.raises(rj.FileError, match="has no tokenizer"):
        rj.load_tokenizer(bare)
    assert rj.load_tokenizer(rj.convert(bare, tmp_path / "m.apr", tokenizer=published)).vocab_size == 49152


@pytest.mark.parametrize(
    ("changes", "tensor", "message"),
    [
        ({"model_type": "bert"}, "pooler.weight", "belongs to something else"),
        ({"model_type": "gemma3", "text_config": {"vocab_size": -1}}, "vision_tower.weight", "vision_tower"),
    ],
)
def test_a_model_that_we_cannot_open_is_not_replaced(tmp_path, changes, tensor, message):
    (tmp_path / "config.json").write_text(json.dumps(changes))
    safetensors.numpy.save_file({tensor: np.ones(3, np.float32)}, tmp_path / "model.safetensors")
    before = files_in(tmp_path)
    with pytest.raises(rj.FileError, match=message):
        rj.save(rj.random_model("tiny"), tmp_path)
    assert files_in(tmp_path) == before


def test_a_tokenizer_is_not_left_beside_another_vocabulary(published):
    with pytest.raises(rj.FileError, match="tokenizer of another vocabulary"):
        rj.save(rj.random_model("tiny"), published)


def test_an_index_removes_only_weights(tmp_path):
    save_tiny(tmp_path, "llama")
    model = rj.load(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "notes.txt"}}')
    rj.save(model, tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "message"), [("m-00001-of-00002.gguf", "one part of a split file"), ("m.guff", "cannot hold Q8_0")]
)
def test_a_destination_that_would_mislead_is_refused(tmp_path, name, message):
    save_tiny(tmp_path / "first", "llama")
    with pytest.raises(rj.RealizarError, match=message):
        rj.convert(tmp_path / "first", tmp_path / name, weights="Q8_0")
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["model.pt", "notes"])
def test_a_path_with_no_format_is_refused(tmp_path, name):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(rj.InputError, match="cannot tell a format"):
        rj.save(rj.random_model("tiny"), tmp_path / name)


MEMORY = """
import re, sys, pathlib, realizar_jax as rj
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
convert, before = rj.convert, peak()
convert(*sys.argv[1:3], weights=sys.argv[3] or None)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(("name", "weights"), [("m.apr", "Q8_0"), ("folder", "")])
def test_converting_holds_a_few_tensors(tmp_path, name, weights):
    config = replace(PRESETS["tiny"], layers=40, width=512, ffn_width=2048)
    source = write(random_weights(config, "F16"), tmp_path / "m.gguf")
    command = [sys.executable, "-c", MEMORY, source, tmp_path / name, weights]
    grown = int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert grown < 8 * 4 * max(map(math.prod, config.weight_shapes().values())) < source.stat().st_size / 7

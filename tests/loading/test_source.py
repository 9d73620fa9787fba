import contextlib
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock
from urllib.parse import unquote

import huggingface_hub
import pytest
import transformers
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

import realizar_jax as rj
from realizar_jax.loading.source import resolve
from tests.tiny_models import gguf_contents, save_tiny, tiny_model, write_gguf

REPO = "owner/model"
COMMIT = "c" * 40


class FakeHub:
    """Serves one folder as REPO, and downloads into a cache laid out as the real client lays it out."""

    def __init__(self, remote, cache):
        self.remote, self.cache = remote, cache / "models--owner--model"
        self.downloaded, self.failure, self.bytes_sent, self.sends_parts = [], None, 0, True

    def model_info(self, repo_id, timeout):
        if self.failure or repo_id != REPO:
            raise self.failure or RepositoryNotFoundError("404", response=MagicMock())
        files = [path.relative_to(self.remote).as_posix() for path in self.remote.rglob("*") if path.is_file()]
        return SimpleNamespace(sha=COMMIT, siblings=[SimpleNamespace(rfilename=name) for name in files])

    def hf_hub_download(self, repo_id, name, revision):
        path = self.cache / "snapshots" / COMMIT / name
        if not path.exists():
            for folder in (path.parent, self.cache / "blobs", self.cache / "refs"):
                folder.mkdir(parents=True, exist_ok=True)
            path.symlink_to(shutil.copy(self.remote / name, self.cache / "blobs" / str(len(self.downloaded))))
            self.downloaded.append(name)
        if revision is None:
            (self.cache / "refs" / "main").write_text(COMMIT)
        return str(path)

    @contextlib.contextmanager
    def stream(self, method, url, headers, **options):
        content = (self.remote / unquote(url.partition(f"/{REPO}/resolve/{COMMIT}/")[2])).read_bytes()
        first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        part = content[first : last + 1] if self.sends_parts else content

        def read():
            self.bytes_sent += len(part)
            return part

        extent = {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(content)}"}
        yield MagicMock(status_code=206 if self.sends_parts else 200, headers=extent, read=read)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "remote", tmp_path / "cache")
    fake.remote.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", fake.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "get_session", lambda: fake)
    return fake


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


def test_local_forms(tmp_path, monkeypatch):
    folder = tmp_path / "мои модели: [1]"
    model = save_tiny(folder, "llama")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    weights = folder / "model.safetensors"
    for source in (folder, str(folder), weights, f"~/{folder.name}", Path("~", folder.name), ".", weights.name):
        assert [path.absolute() for path in rj.describe(source).files] == [weights]

    gguf = write_gguf(folder / "m.Q8_0.GGUF", *gguf_contents(model), matrix_type="Q8_0")
    assert rj.describe(folder).files == (weights,)
    assert rj.describe(f"{folder}:q8_0").files == (gguf,)
    renamed = weights.rename(folder / "other.safetensors")
    assert rj.describe(folder).files == rj.describe(renamed).files == (renamed,)
    renamed.unlink()
    assert rj.describe(folder).files == (gguf,)
    assert rj.describe(blob := gguf.rename(folder / "sha256-00")).files == (blob,)


@pytest.mark.parametrize("suffix", ["", ".gguf", ".apr", ".safetensors"])
@pytest.mark.parametrize(
    ("format", "start"), [("gguf", b"GGUF"), ("apr", b"APR\0"), ("safetensors", b'\x10\0\0\0\0\0\0\0{"a"')]
)
def test_content_settles_the_format(tmp_path, suffix, format, start):
    (path := tmp_path / f"model{suffix}").write_bytes(start)
    assert resolve(path).format == format
    assert resolve(tmp_path).format == (format if suffix else None)


def test_apr_files_are_chosen_as_gguf_files_are_but_after_them(tmp_path):
    touch(tmp_path, "m-Q4_K.apr", "m-Q8_0.APR")
    with pytest.raises(rj.FileError, match=r"several model files.*Q4_K, Q8_0"):
        resolve(tmp_path)
    touch(tmp_path, "m-Q8_0.gguf")
    entries = [resolve(f"{tmp_path}{choice}").entry for choice in ("", ":q8_0", ":Q4_K", ":m-Q8_0.APR")]
    assert entries == ["m-Q8_0.gguf", "m-Q8_0.gguf", "m-Q4_K.apr", "m-Q8_0.APR"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no .gguf file"),
        (["config.json", "pytorch_model.bin"], "only PyTorch pickles"),
        (["model.safetensors"], "no config.json beside"),
        (["m-Q4_0.gguf", "m-Q8_0.gguf"], "several model files.*Q4_0, Q8_0"),
    ],
)
def test_folders_without_one_model(tmp_path, names, message):
    touch(tmp_path, *names)
    with pytest.raises(rj.RealizarError, match=message):
        rj.load(tmp_path)


@pytest.mark.parametrize(
    "source",
    [
        "./a/b",
        "../b",
        "/no/such",
        "~/no-such",
        "~no-such",
        "a/b/c",
        "a/b.gguf",
        "a/b.apr",
        "b.safetensors",
        "gpt2",
        "remote/b",
    ],
)
def test_a_mistyped_path_never_reaches_the_hub(hub, monkeypatch, source):
    monkeypatch.setattr(huggingface_hub, "model_info", ask := MagicMock())
    for each in (source, Path(source), Path(REPO)):
        with pytest.raises(rj.FileError, match="does not exist"):
            rj.load(each)
    ask.assert_not_called()


@pytest.mark.parametrize("source", ["", None, 3, "x" * 5000, "a\0b", "~a\0b"], ids=range(6))
def test_sources_that_are_no_path(source):
    with pytest.raises(rj.RealizarError):
        rj.load(source)


def test_the_prefix_reaches_the_hub_past_a_local_folder(hub):
    save_tiny(hub.remote, "qwen2")
    Path("owner").mkdir()
    with pytest.raises(rj.FileError, match=f"write hf://{REPO}"):
        rj.load(REPO)
    assert rj.describe(f"hf://{REPO}").config.family == "qwen2"


QUANTS = {
    "q4_k_m": "M-Q4_K_M.gguf",
    "Q4_K": "M-Q4_K.gguf",
    "Q4_0": "m.q4_0.gguf",
    "Q4_0_4_4": "M-Q4_0_4_4.gguf",
    "F16": "M-f16.gguf",
    "BF16": "M-BF16.gguf",
    "IQ4_XS": "M_IQ4_XS-imatrix.gguf",
    "UD-Q4_K_M": "M-UD-Q4_K_M.gguf",
    "Q8_0": "Q8_0/M-Q8_0-00001-of-00002.gguf",
    "a-Q6_K.gguf": "a-Q6_K.gguf",
    "b-Q6_K.gguf": "b-Q6_K.gguf",
}


def test_quantisations_match_exactly(hub):
    touch(hub.remote, *QUANTS.values(), "Q8_0/M-Q8_0-00002-of-00002.gguf", "mmproj-F16.gguf", "imatrix.gguf")
    assert {quant: resolve(f"{REPO}:{quant}").entry for quant in QUANTS} == QUANTS
    listing = ", ".join(sorted(quant if quant.endswith(".gguf") else quant.upper() for quant in QUANTS))
    for suffix, fault in ((":Q4", "no GGUF or APR file for Q4"), (":Q6_K", "several"), ("", "several")):
        with pytest.raises(rj.FileError, match=f"{fault}.*: {listing}$"):
            rj.load(REPO + suffix)
    assert hub.downloaded == []


def test_only_the_chosen_gguf_is_fetched_and_it_loads_offline(hub):
    touch(hub.remote, "Q8_0/README.md", "m-Q4_0.gguf", "config.json")
    contents = gguf_contents(tiny_model("qwen3"))
    write_gguf(hub.remote / "Q8_0/m-Q8_0.gguf", *contents, matrix_type="Q8_0", split_max_tensors=20)
    online = rj.load(f"{REPO}:Q8_0")
    assert hub.downloaded == ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]

    hub.failure = ConnectionError("no route")
    assert rj.load(f"{REPO}:Q8_0").config == online.config
    with pytest.raises(rj.FileError, match=r"hub cannot be reached.*no GGUF or APR file for Q4_0; it has: Q8_0"):
        rj.load(f"{REPO}:Q4_0")


def test_only_the_needed_safetensors_files_are_fetched(hub, smollm2):
    tiny_model("llama", vocab_size=49_152).save_pretrained(hub.remote, max_shard_size="15MB")
    needed = {path.name for path in hub.remote.iterdir()}
    shutil.copy(smollm2 / "tokenizer.json", hub.remote)
    (hub.remote / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    touch(hub.remote, "consolidated.safetensors", "pytorch_model.bin", "m-F16.gguf", "onnx/config.json")

    assert rj.load_tokenizer(REPO).render([{"role": "user", "content": "Hi"}]) == "Hi!"
    assert set(hub.downloaded) == {"tokenizer.json", "chat_template.jinja", "config.json"}
    rj.load(REPO)
    online = rj.describe(REPO)
    assert set(hub.downloaded) == needed | {"tokenizer.json", "chat_template.jinja"}

    hub.failure = ConnectionError("no route")
    assert rj.describe(REPO) == online
    online.files[1].unlink()
    with pytest.raises(rj.FileError, match=f"{online.files[1].name} was not downloaded"):
        rj.load(REPO)


@pytest.mark.parametrize("name", ["m.gguf", "Q8_0/м 1.apr", "model.safetensors"])
def test_describing_reads_only_headers(hub, tmp_path, name):
    """The RoPE factors of the GGUF are a tensor, and so have to be read."""
    save_tiny(tmp_path / "local", "llama3", vocab_size=40_000)
    rj.convert(tmp_path / "local", hub.remote if name == "model.safetensors" else hub.remote / name)
    remote, local = rj.describe(REPO), rj.describe(hub.remote / name)
    assert remote.config is not None
    assert remote == replace(local, files=(Path(REPO, name),))
    assert all(name.endswith(".json") for name in hub.downloaded)
    assert 0 < hub.bytes_sent < local.nbytes / 8
    assert rj.load(REPO).config == remote.config


def test_describing_shards_with_a_stored_copy_of_a_tied_head(hub):
    model = tiny_model("llama", vocab_size=80_000)
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    model.save_pretrained(hub.remote, max_shard_size="25MB")
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(hub.remote)
    description = rj.describe(REPO)
    assert (len(description.files), description.config.tied_embeddings) == (2, True)
    assert all(name.endswith(".json") for name in hub.downloaded)
    assert hub.bytes_sent < description.nbytes / 8


def test_a_server_that_sends_only_whole_files_is_not_read(hub):
    write_gguf(hub.remote / "m.gguf", *gguf_contents(tiny_model("llama")))
    hub.sends_parts = False
    with pytest.raises(rj.FileError, match="does not send parts"):
        rj.describe(REPO)
    assert hub.bytes_sent == 0


def test_describing_through_the_real_client_downloads_no_weights(smollm2, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    remote = rj.describe("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert remote == replace(rj.describe(smollm2), files=remote.files)
    assert {path.suffix for path in tmp_path.glob("*/snapshots/*/*")} == {".json"}


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    (hub.remote / "config.json").write_text('{"model_type": "mamba"}')
    touch(hub.remote, "model.safetensors")
    with pytest.raises(rj.UnsupportedError, match="mamba"):
        rj.load(REPO)
    with pytest.raises(rj.FileError, match=r"no tokenizer\.json"):
        rj.load_tokenizer(REPO)
    assert hub.downloaded == ["config.json"]


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (RepositoryNotFoundError("404", response=MagicMock()), "not a local file or folder, and the hub has no such"),
        (ConnectionError("no\nroute"), "ConnectionError: no route"),
    ],
)
def test_hub_failures_are_explained(hub, failure, message):
    hub.failure = failure
    with pytest.raises(rj.FileError, match=message):
        rj.load(REPO)


@pytest.mark.parametrize("source", ["a/b--c", "hf://a/b/c", "hf://"])
def test_invalid_hub_ids(monkeypatch, source):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(rj.FileError, match="not a valid hub id"):
        rj.load(source)


def test_a_gated_download_is_explained(hub, monkeypatch):
    touch(hub.remote, "m.gguf")
    refuse = MagicMock(side_effect=GatedRepoError("403", response=MagicMock()))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(rj.FileError, match=r"m\.gguf: the repository is gated"):
        rj.load(REPO)


def test_a_gguf_brings_its_own_tokenizer(edited_gguf):
    tokenizer = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab", "<|im_end|>"], "merges": ["a b"]}
    path = edited_gguf({f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()})
    assert rj.load_tokenizer(path).encode("bab") == [1, 2]
    assert rj.describe(path).config.eos_tokens == (3,)


@pytest.mark.parametrize("offline", [False, True])
def test_smollm2_through_the_real_client(smollm2, monkeypatch, offline):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert rj.describe(repo) == rj.describe(smollm2)
    assert rj.load_tokenizer(repo).encode("Hi 42") == transformers.AutoTokenizer.from_pretrained(smollm2).encode(
        "Hi 42"
    )


def test_a_config_or_tokenizer_file_stands_for_its_folder(smollm2):
    assert rj.describe(smollm2 / "config.json").files == (smollm2 / "model.safetensors",)
    assert rj.load_tokenizer(smollm2 / "tokenizer.json").vocab_size == 49152

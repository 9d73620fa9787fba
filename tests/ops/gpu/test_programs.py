"""Whole steps as a GPU gets them. Lowering needs no card, and compiling needs only JAX's CUDA plugin and ptxas."""

import importlib.util
import re
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies

import realizar_jax as rj
from realizar_jax.loading.presets import PRESETS
from realizar_jax.ops import backends, gpu
from tests.ops.gpu.layouts import for_gpu

LAYERS = 2
H100 = """platform_name: "CUDA" dnn_version_info {major: 9 minor: 10} gpu_device_info {
  cuda_compute_capability {major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 memory_bandwidth: 3352000000000 l2_cache_size: 52428800
  device_memory_size: 80000000000 driver_version: "13.0.0" runtime_version: "12.9.0" threads_per_warp: 32
  threads_per_block_limit: 1024 threads_per_core_limit: 2048 registers_per_core_limit: 65536
  registers_per_block_limit: 65536 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472}"""

needs_plugin = pytest.mark.skipif(
    not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    or jax.__version_info__ < (0, 11, 2),
    reason="needs jax 0.11.2 or later with its CUDA plugin",
)


@pytest.fixture(scope="module")
def model():
    config = replace(PRESETS["qwen2.5-1.5b"], layers=LAYERS, vocab_size=512)
    model = rj.random_model(config, device="cpu")
    return model.with_weights({name: for_gpu(x) for name, x in model.weights.items() if len(x.shape) == 2})


@pytest.fixture
def use_kernels(monkeypatch):
    def choose(present):
        monkeypatch.setattr(gpu, "has_kernels", lambda: present)
        jax.clear_caches()

    yield choose
    jax.clear_caches()


def step(model, tokens, cache):
    return rj.forward(model, tokens, cache, logits="last")


def arguments(model, batch, tokens):
    return model, np.zeros((batch, tokens), np.int32), jax.eval_shape(lambda: rj.init_cache(model, batch, 1024))


def named_on_a_card(model):
    with mock.patch.dict(backends._MODULES, {model.device.platform: gpu.__name__}):
        return model.kernels()


def compile_for_h100(*args):
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), ("card",)), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with jax.default_device(device):
        return jax.jit(step, donate_argnames="cache").lower(*shapes).compile()


@pytest.mark.parametrize(
    ("present", "precision", "tokens", "kernels"),
    [
        (True, "fast", 1, {"project", "attend"}),
        (True, "fast", 128, {"project"}),  # The output head has only the last token.
        (True, "exact", 1, set()),
        (False, "fast", 1, set()),
    ],
)
def test_the_kernels_that_are_named_are_the_ones_that_run(model, use_kernels, present, precision, tokens, kernels):
    use_kernels(present)
    model = model.with_options(precision=precision)
    text = jax.jit(step).trace(*arguments(model, 1, tokens)).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"(project|attend)_mosaic_gpu", text)) == kernels
    assert (gpu.matmul_kernel(model.embedding, model.options) == "hopper") == bool(kernels)
    assert (named_on_a_card(model)["attention"] == "hopper") == bool(kernels)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_size": 32}, "xla"),
        ({"score_cap": 50.0}, "xla"),
        ({"scores_shrink_by_layer": True}, "hopper, xla"),
        ({"layer_kinds": ("sliding_attention", "full_attention"), "window": 64}, "hopper, xla"),
    ],
)
def test_attention_that_the_kernel_lacks_is_named_layer_by_layer(model, use_kernels, change, named):
    use_kernels(True)
    changed = rj.Model.from_weights(replace(model.config, **change), model.weights, model.options)
    assert named_on_a_card(changed)["attention"] == named


@needs_plugin
@pytest.mark.parametrize("batch", [1, 8])
def test_a_layer_decodes_in_five_launches_with_the_cache_in_place(model, use_kernels, batch):
    use_kernels(True)
    _, _, cache = args = arguments(model, batch, 1)
    compiled = compile_for_h100(*args)
    layer_bytes = 2 * cache.layers[0].keys.size * cache.layers[0].keys.dtype.itemsize
    assert compiled.as_text().count('custom_call_target="mosaic_gpu_v2"') == 5 * LAYERS + 1
    assert compiled.memory_analysis().alias_size_in_bytes >= LAYERS * layer_bytes
    assert compiled.memory_analysis().temp_size_in_bytes < layer_bytes / 2


@needs_plugin
def test_a_mixture_decodes_without_unpacking_its_experts(model, use_kernels):
    use_kernels(True)
    config = replace(model.config, layers=1, experts=16, active_experts=4, expert_width=512)
    mixture = rj.random_model(config, device="cpu")
    mixture = mixture.with_weights({name: for_gpu(x) for name, x in mixture.weights.items() if len(x.shape) > 1})
    compiled = compile_for_h100(*arguments(mixture, 1, 1))
    chosen_weights = config.active_experts * 2 * config.expert_width * config.width
    assert compiled.memory_analysis().temp_size_in_bytes < chosen_weights


@needs_plugin
@pytest.mark.parametrize(("tokens", "bytes_a_weight"), [(1, 0.5), (128, 6)])
def test_xla_unpacks_nothing_to_decode_and_one_layer_to_prefill(model, use_kernels, tokens, bytes_a_weight):
    use_kernels(False)
    compiled = compile_for_h100(*arguments(model, 1, tokens))
    assert compiled.memory_analysis().temp_size_in_bytes < bytes_a_weight * model.config.width * model.config.ffn_width

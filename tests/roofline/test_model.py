import contextlib
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.core.errors import InputError
from gpu_regime.core.roofline.models import Model
from gpu_regime.core.roofline.step import decode_step, prefill
from gpu_regime.roofline.counting.families import FAMILIES
from gpu_regime.roofline.model_config import model_from_text
from tests.support.models import (
    TINY,
    TINY_ATTENTION,
    TINY_FAMILIES,
    TINY_MLA,
    TINY_MLP,
    TINY_MOE,
    TINY_TABLE,
    model_of,
)

LAYERS = TINY_ATTENTION + TINY_MLP


def test_a_dense_model_counts_its_layers_and_both_tables():
    model = model_of(TINY)
    assert model.parameters == model.active_parameters == LAYERS + 2 * TINY_TABLE


def test_tied_embeddings_count_once_and_are_still_read_as_the_head():
    model = model_of(TINY, tie_word_embeddings=True)
    assert model.parameters == LAYERS + TINY_TABLE
    assert decode_step(model, 1, 0).bytes == decode_step(model_of(TINY), 1, 0).bytes


def test_only_the_chosen_experts_are_active():
    model = model_of(TINY_MOE)
    always = TINY_ATTENTION + 2 * TINY_TABLE + 4 * 64 * 8
    assert model.parameters == always + 8 * TINY_MLP
    assert model.active_parameters == always + 2 * TINY_MLP


def test_latent_attention_with_a_dense_first_layer_and_a_shared_expert():
    attention = 24 * (64 + 4 * 24) + 64 * 40 + 32 * 4 * 32 + 4 * 16 * 64
    sparse_layer = 64 * 8 + (8 + 1) * 3 * 64 * 32
    expected = 4 * attention + TINY_MLP / 4 + 3 * sparse_layer + 2 * TINY_TABLE
    assert model_of(TINY_MLA).parameters == expected


@pytest.mark.parametrize(
    ("changes", "sparse_layers"),
    [
        ({"decoder_sparse_step": 2}, 2),
        ({"mlp_only_layers": [0]}, 3),
        ({"moe_layers": [3]}, 1),
        ({"mlp_layer_types": ["dense", "dense", "sparse", "sparse"]}, 2),
    ],
)
def test_each_way_of_placing_experts_is_followed(changes, sparse_layers):
    assert model_of(TINY_MOE, **changes).experts.weights.parameters == sparse_layers * 8 * 24_576


def test_a_nested_config_takes_its_familys_defaults_and_the_outer_dtype():
    text = {key: value for key, value in TINY.items() if key not in ("vocab_size", "model_type")}
    model = model_of({"model_type": "gemma3", "torch_dtype": "float16", "text_config": text})
    assert model.head.parameters == 262_208 * 64
    assert model.parameters == model.dense.parameters + model.head.parameters
    assert model.dtype == "fp16"
    assert "language model" in model.notes[0]


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({"model_type": "mistral", "sliding_window": None}, (0, 0)),
        ({"model_type": "mistral", "sliding_window": 16}, (4, 16)),
        ({"model_type": "qwen2", "sliding_window": 16}, (0, 0)),
        ({"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 3}, (1, 16)),
        ({"model_type": "gemma2"}, (2, 4096)),
        (
            {"sliding_window": 8, "layer_types": ["sliding_attention", *["full_attention"] * 3]},
            (1, 8),
        ),
        ({"attention_chunk_size": 32}, (3, 32)),
    ],
)
def test_windows_cover_the_layers_that_the_config_says(changes, window):
    attention = model_of(TINY, **changes).attention
    assert (attention.window_layers, attention.window_tokens) == window


def compressed(weights, activations=None):
    group = {"weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


FP8 = {"num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    ("stored", "bits", "arithmetic"),
    [
        ({"quant_method": "fp8"}, 8, "fp8"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128, "fp16"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, "fp16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5, "fp4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5, "fp16"),
        (compressed(FP8, FP8), 8, "fp8"),
        (compressed(FP8), 8, "fp16"),
        (compressed({"num_bits": 4, "type": "int", "group_size": 32}), 4.5, "fp16"),
    ],
)
def test_quantisation_narrows_the_layers_and_spares_the_head(stored, bits, arithmetic):
    model = model_of(TINY, quantization_config=stored)
    assert model.dense.bytes == LAYERS * bits / 8
    assert model.head.bytes == TINY_TABLE * 2
    assert (model.arithmetic, model.attention.kv_dtype) == (arithmetic, "bf16")


@pytest.mark.parametrize(
    ("modules", "share"),
    [
        (["model.layers.*.self_attn"], 1),
        (["re:.*self_attn.*"], 1),
        (["model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.o_proj"], 0.25),
        (["model.layers.0.self_attn.q_norm", "vision_tower.layers.1.self_attn.q_proj"], 0),
    ],
)
def test_attention_that_quantisation_spares_stays_wide(modules, share):
    model = model_of(TINY, quantization_config={"quant_method": "fp8", "ignore": modules})
    assert model.dense.bytes == LAYERS + share * TINY_ATTENTION


def test_a_checkpoint_with_cache_scales_has_a_narrow_cache():
    model = model_of(TINY, quantization_config=compressed(FP8) | {"kv_cache_scheme": FP8})
    assert model.attention.kv_dtype == "fp8"


def test_a_cache_scheme_may_be_a_name():
    stored = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_scheme": "FP8"}
    model = model_of(TINY, quantization_config=stored)
    assert (model.dtype, model.attention.kv_dtype) == ("fp8", "fp8")


def test_mixed_precision_gives_each_part_its_own_width():
    listed = {f"model.layers.{n}.mlp.experts.0.up_proj": {"quant_algo": "NVFP4"} for n in range(4)}
    listed["model.layers.0.self_attn.o_proj"] = listed["lm_head"] = {"quant_algo": "FP8"}
    stored = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    model = model_of(TINY_MOE, quantization_config=stored)
    assert (model.dtype, model.experts.weights.bytes) == ("nvfp4", 8 * TINY_MLP * 4.5 / 8)
    assert model.dense.bytes == TINY_ATTENTION * (0.25 + 0.75 * 2) + 2 * 4 * 64 * 8
    assert model.head.bytes == TINY_TABLE


def test_naming_a_checkpoints_own_dtype_changes_nothing():
    config = TINY_MOE | {"quantization_config": {"quant_method": "fp8", "ignore": ["*.self_attn"]}}
    assert model_of(config, "fp8") == model_of(config)


def test_dtypes_given_at_load_overrule_the_checkpoint():
    model = model_of(TINY, "fp8", "fp8_e5m2", quantization_config={"quant_method": "novel"})
    assert (model.dense.bytes, model.attention.kv_dtype) == (LAYERS, "fp8")


def test_a_float32_checkpoint_is_served_in_16_bits_unless_told():
    assert model_of(TINY, torch_dtype="float32").dense.bytes == 2 * LAYERS
    assert "float32" in model_of(TINY, torch_dtype="float32").notes[0]
    assert model_of(TINY, "fp32", torch_dtype="float32").dense.bytes == 4 * LAYERS


def test_inline_settings_give_a_size_or_wrap_a_config():
    sized = model_from_text('{"parameters": "70B", "dtype": "fp8"}')
    assert (sized.dense.bytes, sized.attention) == (70e9, None)
    assert "KV cache" in sized.notes[0]
    wrapped = model_from_text(json.dumps({"config": TINY, "kv_dtype": "fp8"}))
    assert wrapped == model_of(TINY, kv_dtype="fp8")


@pytest.mark.parametrize("config", [TINY, TINY_MOE, TINY_MLA, *TINY_FAMILIES.values()])
def test_a_model_survives_a_recording(config):
    model = model_of(config)
    assert msgspec.json.decode(msgspec.json.encode(model), type=Model) == model


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (TINY | {"model_type": "lama"}, 'model_type "lama" cannot be counted'),
        (TINY_MOE | {"model_type": "novel"}, "total and active parameters if it is a mixture"),
        (TINY | {"model_type": None}, "model_type is missing"),
        (TINY | {"hidden_size": None}, "hidden_size is missing"),
        (TINY | {"hidden_size": True}, "hidden_size is True"),
        (TINY | {"hidden_size": 10**400}, "hidden_size is 1000"),
        (TINY | {"num_hidden_layers": 10**6}, "over the limit of 1,024"),
        (TINY | {"no_rope_layers": [1] * 9999, "attention_chunk_size": 8}, "at most 2,048 numbers"),
        (TINY | {"num_key_value_heads": 3}, "must divide 4 heads"),
        (TINY | {"mamba_d_state": 16}, "mamba_d_state shows state-space layers"),
        (TINY | {"layer_types": ["linear_attention"]}, 'layer_types has "linear_attention"'),
        (TINY | {"torch_dtype": "float7"}, 'torch_dtype .*"float7"'),
        (TINY | {"quantization_config": {"quant_method": "x"}}, "quantization_config.quant_method"),
        (TINY_MOE | {"num_experts_per_tok": 9}, "of only 8 experts"),
        ({"text_config": TINY | {"vocab_size": "9"}}, "text_config.vocab_size"),
        ({"parameters": 70}, "70 is not a parameter count"),
        ({"parameters": "7B", "dtyp": "fp8"}, "dtyp"),
        ({"parameters": "7B", "kv_dtype": "fp8"}, "kv_dtype needs config"),
        ({"config": "config.json"}, "no file is read"),
        ([], "not a JSON object"),
    ],
)
def test_what_cannot_be_counted_is_named(document, message):
    with pytest.raises(InputError, match=message):
        model_from_text(json.dumps(document))


@pytest.mark.parametrize("depth", [40, 100_000])
def test_deep_nesting_is_refused(depth):
    with pytest.raises(InputError, match="limit of 32 levels"):
        model_from_text('{"a":' + "[" * depth + "]" * depth + "}")


KEYS = [
    *sorted({key for config in (TINY_MLA, *TINY_FAMILIES.values()) for key in config}),
    *("per_layer_config", "layers_block_type", "quantized_layers", "moe_layer_freq"),
    *("text_config", "quantization_config", "quant_method", "bits", "config_groups", "ignore"),
    *("layer_types", "sliding_window", "attention_chunk_size", "moe_layers", "head_dim", "dtype"),
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 70)
    | st.floats()
    | st.sampled_from([*FAMILIES, "fp8", "awq", "compressed-tensors", ""]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=4,
)


@given(
    st.sampled_from([TINY, TINY_MOE, TINY_MLA, *TINY_FAMILIES.values()]),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2),
)
def test_any_damaged_config_is_refused_or_gives_sound_figures(config, changes):
    with contextlib.suppress(InputError):
        model = model_of(config | changes)
        assert 0 < model.active_parameters <= model.parameters
        assert decode_step(model, 4, 100).intensity > 0
        assert prefill(model, 100).intensity > 0


@pytest.mark.parametrize(
    ("model_type", "dimensions", "billions"),
    [
        ("baichuan", (4096, 11008, 32, 32, 32, 125_696), 7.51),  # Baichuan2-7B
        ("glm", (4096, 13696, 40, 32, 2, 151_552), 9.40),  # glm-4-9b
        ("gptj", (4096, 16384, 28, 16, 16, 50_400), 6.05),
        ("internlm2", (4096, 14336, 32, 32, 8, 92_544), 7.74),
        ("internlm3", (4096, 10240, 48, 32, 2, 128_512), 8.80),
        ("nemotron", (3072, 9216, 32, 24, 8, 256_000), 4.19),  # Minitron-4B
        ("stablelm", (5120, 13824, 40, 32, 8, 100_352), 12.14),  # StableLM 2 12B
    ],
)
def test_plain_decoders_have_their_published_size(model_type, dimensions, billions):
    keys = [key for key in TINY if key != "model_type"]
    model = model_of(dict(zip(keys, dimensions, strict=True)), model_type=model_type)
    assert model.parameters == pytest.approx(billions * 1e9, rel=0.005)

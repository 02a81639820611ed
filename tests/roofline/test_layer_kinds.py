"""What each kind of layer stores and reads, on models small enough to count by hand."""

import pytest

from gpu_regime.core.errors import InputError
from gpu_regime.core.roofline.step import cache_bytes, decode_step, prefill
from tests.support.models import TINY, TINY_FAMILIES, TINY_MLA, TINY_TABLE, model_of


def stored_and_read(model, context, tp=1):
    return cache_bytes(model, context, tp), decode_step(model, 1, context, tp).kv_bytes


def test_linear_attention_reads_and_writes_a_fixed_state_beside_one_layers_cache():
    state, cache = 3 * 2 * (4 * 8 * 8 + 3 * 64), 100 * 2 * 32 * 2
    model = model_of(TINY_FAMILIES["linear"])
    assert stored_and_read(model, 100) == (state + cache, 2 * state + cache)
    assert stored_and_read(model, 0, tp=2) == (state / 2, state)


def test_a_state_space_layer_keeps_its_state_in_its_own_dtype():
    model = model_of(TINY_FAMILIES["state space"], kv_dtype="fp8")
    assert cache_bytes(model, 10, 1) == 4 * 32 * 16 + 2 * 3 * 64 + 10 * 2 * 32
    assert model.experts.weights.parameters == 8 * 2 * 64 * 128


def test_a_model_with_no_attention_costs_the_same_at_any_context():
    model = model_of(TINY_FAMILIES["state space"], hybrid_override_pattern="MM")
    assert model.cache_known
    assert decode_step(model, 2, 10) == decode_step(model, 2, 10_000)


@pytest.mark.parametrize(("kv_dtype", "width"), [("bf16", 2), ("fp8", 1)])
def test_sparse_attention_stores_every_token_and_reads_the_picked_and_the_index(kv_dtype, width):
    model = model_of(TINY_FAMILIES["sparse"], kv_dtype=kv_dtype)
    entry, index = 40 * width, 100 * 4
    assert stored_and_read(model, 100) == (4 * (100 * entry + index), 4 * (8 * entry + index))
    assert prefill(model, 10_000).flops < prefill(model_of(TINY_MLA), 10_000).flops


def test_layers_that_borrow_an_index_have_none_of_their_own():
    model = model_of(TINY_FAMILIES["sparse"], indexer_types=["full", *["shared"] * 3])
    assert [each.layers for each in model.all_attention] == [4, 1]


def test_compressed_attention_keeps_an_entry_for_several_tokens():
    windows, index = 4 * 16, 2 * 320 * 4
    stored, read = windows + 2 * 320 + 10, windows + 2 * 8 + 10
    model = model_of(TINY_FAMILIES["compressed"])
    assert stored_and_read(model, 1280) == (32 * stored + index, 32 * read + index)


def test_a_borrowed_cache_is_read_twice_and_stored_once():
    stored = 2 * 2 * (8 * 32 + 100 * 64)
    assert stored_and_read(model_of(TINY_FAMILIES["shared"]), 100) == (stored, 2 * stored)


def test_a_pruned_layer_counts_only_what_is_left_of_it():
    model = model_of(TINY_FAMILIES["pruned"])
    assert model.parameters == 2 * 64 * 16 * 5 + 3 * 64 * 256 + 2 * TINY_TABLE


SIZES = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "vocab_size moe_intermediate_size num_experts num_experts_per_tok num_shared_experts"
)
OLMO_LINEAR = {
    "linear_num_key_heads": 30,
    "linear_num_value_heads": 30,
    "linear_key_head_dim": 96,
    "linear_value_head_dim": 192,
    "linear_conv_kernel_dim": 4,
}


@pytest.mark.parametrize(
    ("model_type", "sizes", "more", "billions"),
    [
        ("afmoe", (2048, 6144, 32, 16, 16, 200192, 1408, 64, 6, 2), {"num_dense_layers": 1}, 19.23),
        (
            "dots1",
            (4608, 10944, 62, 32, 32, 152064, 1408, 128, 6, 2),
            {"first_k_dense_replace": 1},
            161.21,
        ),
        ("flex_olmo", (4096, 11008, 32, 32, 32, 100352, None, 7, 5), {}, 33.27),
        ("hy_v3", (4096, 13312, 80, 64, 8, 120832, 1536, 192, 8, 1), {}, 295.03),
        ("jais2", (3328, 26624, 32, 26, 26, 150272), {}, 8.09),
        ("olmo", (4096, 11008, 32, 32, 32, 50304), {}, 6.89),
        ("olmo_hybrid", (3840, 11008, 32, 30, 30, 100352), OLMO_LINEAR, 7.43),
    ],
)
def test_a_family_that_is_one_row_counts_as_transformers_does(model_type, sizes, more, billions):
    config = dict(zip(SIZES.split(), sizes, strict=False), model_type=model_type, **more)
    assert model_of(config).parameters == pytest.approx(billions * 1e9, rel=0.001)


FALCON = "model_type hidden_size num_attention_heads num_hidden_layers vocab_size"
GROUPED = {"new_decoder_architecture": True, "num_kv_heads": 8}
STARCODER = {"n_inner": 24576, "n_positions": 8192}


@pytest.mark.parametrize(
    ("sizes", "more", "billions", "kv_heads"),
    [
        (("falcon", 4544, 71, 32, 65024), {"num_kv_heads": 71}, 6.922, 1),
        (("falcon", 8192, 128, 60, 65024), GROUPED, 41.303, 8),
        (("falcon", 2048, 32, 24, 50304), {"multi_query": False}, 1.311, 32),
        (("bloom", None, 112, 70, 250880), {"n_embed": 14336}, 176.247, 112),
        (("gpt_bigcode", 6144, 48, 40, 49152), STARCODER, 15.517, 1),
    ],
)
def test_a_flag_for_one_kv_head_counts_as_in_transformers(sizes, more, billions, kv_heads):
    model = model_of(dict(zip(FALCON.split(), sizes, strict=True)) | more)
    assert model.parameters == pytest.approx(billions * 1e9, rel=0.001)
    assert model.attention.kv_heads == kv_heads


def test_kv_heads_and_an_experts_width_that_are_left_out_are_the_familys_own():
    sizes = (2048, 6144, 48, 32, None, 151936, None, 128, 8)
    config = {key: size for key, size in zip(SIZES.split(), sizes, strict=False) if size}
    model = model_of(config, model_type="qwen3_moe", head_dim=128)
    assert model.parameters == pytest.approx(30.532e9, rel=0.001)
    assert model.attention.kv_heads == 4


def test_a_model_is_cut_down_by_its_layer_count_but_for_nemotron_h():
    listed = {"layers_block_type": ["attention"] * 4, "layer_types": ["full_attention"] * 4}
    assert model_of(TINY | listed, num_hidden_layers=2).attention.layers == 2
    first, _ = TINY_FAMILIES["pruned"]["block_configs"]
    assert model_of(TINY_FAMILIES["pruned"], block_configs=[first] * 5).attention.layers == 2
    hybrid = TINY_FAMILIES["state space"]
    assert model_of(hybrid, num_hidden_layers=1) == model_of(hybrid)


def test_an_unknown_kind_of_layer_is_refused_wherever_it_is_listed():
    with pytest.raises(InputError, match='layer_types has "novel"'):
        model_of(TINY, layer_types=["full_attention"] * 4 + ["novel"])

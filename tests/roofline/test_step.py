import pytest

from gpu_regime.core.roofline.step import decode_step, prefill
from tests.support.models import (
    TINY,
    TINY_ATTENTION,
    TINY_MLA,
    TINY_MLP,
    TINY_MOE,
    TINY_TABLE,
    model_of,
)

LAYERS = TINY_ATTENTION + TINY_MLP
KV_BYTES_PER_TOKEN = 4 * 2 * 32 * 2
FLOPS_PER_PAIR = 4 * 4 * 64


def test_decode_reads_the_weights_once_and_every_requests_cache():
    step = decode_step(model_of(TINY), 3, 10)
    assert step.weight_bytes == 2 * (LAYERS + TINY_TABLE)
    assert step.kv_bytes == 3 * 10 * KV_BYTES_PER_TOKEN
    assert step.flops == 3 * (2 * (LAYERS + TINY_TABLE) + 10 * FLOPS_PER_PAIR)


def test_kv_heads_split_until_each_gpu_has_one_and_are_then_copied():
    one, two, four = (decode_step(model_of(TINY), 1, 10, tp) for tp in (1, 2, 4))
    assert one.kv_bytes / 2 == two.kv_bytes == four.kv_bytes
    assert (four.weight_bytes, four.flops) == (one.weight_bytes / 4, one.flops / 4)


def test_every_gpu_reads_the_whole_latent_cache():
    assert decode_step(model_of(TINY_MLA), 1, 10, 4).kv_bytes == 10 * 4 * (32 + 8) * 2


def test_a_narrow_cache_halves_its_bytes():
    assert decode_step(model_of(TINY, kv_dtype="fp8"), 1, 2).kv_bytes == KV_BYTES_PER_TOKEN


@pytest.mark.parametrize(("batch", "experts"), [(1, 2), (2, 3.5), (500, 8)])
def test_experts_touched_grow_with_the_batch(batch, experts):
    model = model_of(TINY_MOE)
    routed = decode_step(model, batch, 0).weight_bytes - model.dense.bytes - model.head.bytes
    assert routed == pytest.approx(experts * 2 * TINY_MLP)


def test_data_parallel_ranks_share_the_experts():
    model = model_of(TINY_MOE)
    routed = decode_step(model, 500, 0, ranks=4).weight_bytes - model.dense.bytes - model.head.bytes
    assert routed == pytest.approx(2 * 2 * TINY_MLP)


def test_a_window_caps_the_cache_that_is_read():
    assert decode_step(model_of(TINY, sliding_window=8), 1, 99).kv_bytes == 8 * KV_BYTES_PER_TOKEN


def test_speculation_adds_arithmetic_and_no_bytes():
    plain, three = (decode_step(model_of(TINY), 2, 10, tokens_per_request=n) for n in (1, 3))
    assert (three.flops, three.bytes) == (3 * plain.flops, plain.bytes)


@pytest.mark.parametrize(
    ("changes", "span"),
    [
        ({}, lambda position: position + 1),
        ({"sliding_window": 8}, lambda position: min(position + 1, 8)),
        ({"attention_chunk_size": 8, "no_rope_layers": [1] * 4}, lambda position: position % 8 + 1),
    ],
)
def test_prefill_attends_to_what_each_position_can_see(changes, span):
    attention = sum(map(span, range(21))) * FLOPS_PER_PAIR
    assert (
        prefill(model_of(TINY, **changes), 21).flops == 2 * (21 * LAYERS + TINY_TABLE) + attention
    )

"""The values of model_type that can be counted, and what each takes for granted.

Defaults are those of transformers' configuration classes. A saved config may leave out any field
that has its default, and nested ones often do.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from gpu_regime.roofline.counting import blocks, layouts
from gpu_regime.roofline.counting.blocks import Block, gated_delta_net, latent, mamba, mamba2
from gpu_regime.roofline.counting.fields import BY_SIZE_HINT, Fields, shown


class Family(Struct, frozen=True):
    defaults: dict[str, Any] = {}
    layout: Callable[[Fields, int], layouts.Layer] = layouts.standard
    attention: Callable[[Fields], Block] = blocks.grouped
    recurrent: Callable[[Fields], Block] | None = None
    mlp_matrices: int = 3  # gate, up and down; older models have no gate
    experts: bool = False
    learned_positions: bool = False


def _windows(tokens: int, full_every: int) -> dict[str, int]:
    return {"sliding_window": tokens, "sliding_window_pattern": full_every}


_TIED = {"tie_word_embeddings": True}
_MULTI_QUERY = {**_TIED, "multi_query": True}
_HEAD_128 = {"head_dim": 128}
_KV_HEADS_8 = {"num_key_value_heads": 8}
_FIRST_DENSE = {"first_k_dense_replace": 1}
_GEMMA = {**_TIED, "head_dim": 256, "vocab_size": 256_000}
_GEMMA_3 = {**_GEMMA, "vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA_4 = {**_GEMMA, "vocab_size": 262_144, "global_head_dim": 512, **_windows(512, 6)}
_PER_LAYER_INPUT = {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144}
_KIMI = {**_FIRST_DENSE, "mamba_ssm_dtype": "float32"}
_NEMOTRON_H = {**_HEAD_128, "n_groups": 8}
_QWEN = {"use_sliding_window": False}
_QWEN_HYBRID = {"head_dim": 256, "full_attention_interval": 4, "attn_output_gate": True}

# By the model_types that are counted alike, with the multimodal ones that have that language part.
_ROWS = {
    "baichuan exaone granite hunyuan_v1_dense hyperclovax internlm2 internlm3": Family(),
    "llama olmo olmo2 phi3 stablelm": Family(),
    "apertus arcee codegen gpt_neox gptj jais2 nemotron persimmon phi": Family(mlp_matrices=2),
    "flex_olmo glm4_moe glm4v_moe_text granitemoe granitemoeshared olmoe phimoe": Family(
        experts=True
    ),
    "afmoe": Family({**_HEAD_128, "attn_output_gate": True, **_windows(1024, 4)}, experts=True),
    "axk1 glm4_moe_lite sarvam_mla": Family(_FIRST_DENSE, attention=latent, experts=True),
    "bamba": Family({}, layouts.bamba, recurrent=mamba2),
    "bloom": Family(_TIED, layouts.multi_query, mlp_matrices=2),
    "cohere": Family(_TIED),
    "cohere2": Family(_TIED | _windows(4096, 4)),
    "cwm": Family(_HEAD_128 | _KV_HEADS_8 | _windows(8192, 4)),
    "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 mistral4": Family(attention=latent, experts=True),
    "deepseek_v4 deepseek_ref": Family({}, layouts.deepseek_v4, blocks.compressed, experts=True),
    "dots1": Family({"max_window_layers": 62}, experts=True),
    "ernie4_5": Family(_TIED | _HEAD_128),
    "ernie4_5_moe": Family({**_TIED, "moe_layer_start_index": 1}, experts=True),
    "exaone4": Family(_windows(4096, 4)),
    "exaone_moe": Family(_windows(4096, 4) | _FIRST_DENSE, experts=True),
    "falcon": Family(_MULTI_QUERY, layouts.multi_query, mlp_matrices=2),
    "falcon_h1": Family({}, layouts.side_by_side, recurrent=mamba2),
    "gemma": Family(_GEMMA),
    "gemma2 vaultgemma": Family(_GEMMA | _windows(4096, 2)),
    "gemma3_text gemma3": Family(_GEMMA_3 | _windows(4096, 6)),
    "gemma4_text gemma4": Family(_GEMMA_4 | _PER_LAYER_INPUT, layouts.gemma4, experts=True),
    "glm glm4 glm4v_text helium seed_oss": Family(_HEAD_128),
    "glm_moe_dsa": Family({"first_k_dense_replace": 3}, layouts.glm_sparse, latent, experts=True),
    "gpt2 opt": Family(_TIED, mlp_matrices=2, learned_positions=True),
    "gpt_bigcode": Family(
        _MULTI_QUERY, layouts.multi_query, mlp_matrices=2, learned_positions=True
    ),
    "gpt_oss": Family({"head_dim": 64, **_windows(128, 2)}, experts=True),
    "granite_swa": Family({**_TIED, "num_key_value_heads": 4, **_windows(128, 4)}),
    "granitemoe_swa": Family(_windows(128, 4), experts=True),
    "granitemoehybrid": Family({}, layouts.granite_hybrid, recurrent=mamba2, experts=True),
    "hy_v3": Family(_HEAD_128 | _FIRST_DENSE, experts=True),
    "iquestcoder ministral3": Family(_HEAD_128 | _KV_HEADS_8),
    "jamba": Family({}, layouts.jamba, recurrent=mamba, experts=True),
    "kimi_linear": Family(_KIMI, layouts.kimi_linear, latent, blocks.kimi_delta, experts=True),
    "llama4_text llama4": Family(
        {**_HEAD_128, "n_shared_experts": 1, "attention_chunk_size": 8192}, experts=True
    ),
    "mamba falcon_mamba": Family(_TIED, layouts.recurrent_only, recurrent=mamba),
    "mamba2": Family({}, layouts.recurrent_only, recurrent=mamba2),
    "mimo qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text": Family(_QWEN),
    "mimo_v2_flash": Family({}, layouts.mimo_v2, experts=True),
    "minicpm3": Family({**_TIED, "q_lora_rank": 768}, attention=latent),
    "minimax_m2 solar_open": Family(_HEAD_128, experts=True),
    "minimax_m3 minimax_m3_vl minimax_m3_vl_text": Family(
        _HEAD_128, layouts.minimax_m3, blocks.block_sparse, experts=True
    ),
    "ministral mistral": Family({**_KV_HEADS_8, "sliding_window": 4096}),
    "mixtral": Family(_KV_HEADS_8, experts=True),
    "mllama_text_model": Family({}, layouts.mllama),
    "nemotron-nas": Family({}, layouts.nemotron_nas),
    "nemotron_h": Family(
        _NEMOTRON_H, layouts.nemotron_h, recurrent=mamba2, mlp_matrices=2, experts=True
    ),
    "olmo3": Family(_windows(4096, 4)),
    "olmo_hybrid": Family({"full_attention_interval": 4}, recurrent=gated_delta_net),
    "qwen2_moe qwen3_moe qwen3_vl_moe qwen3_vl_moe_text": Family(_QWEN, experts=True),
    "qwen3 qwen3_vl qwen3_vl_text": Family(_QWEN | _HEAD_128),
    "qwen3_5_moe_text qwen3_5_moe qwen3_next": Family(
        _QWEN_HYBRID, recurrent=gated_delta_net, experts=True
    ),
    "qwen3_5_text qwen3_5": Family(_QWEN_HYBRID, recurrent=gated_delta_net),
    "sarvam_moe": Family({**_FIRST_DENSE, "head_dim": 64}, experts=True),
    "smollm3": Family(_QWEN | _TIED),
    "starcoder2": Family(_TIED, mlp_matrices=2),
    "step3p5 step3p7": Family({"first_k_dense_replace": 3}, layouts.step3, experts=True),
    "youtu": Family({**_TIED, "q_lora_rank": 1536}, attention=latent),
}
FAMILIES = {name: family for names, family in _ROWS.items() for name in names.split()}
# More defaults, by field and value. Without them a model would count as having a KV head for each
# query head, experts as wide as its dense MLP, or attention to every token. They are kept out of
# the rows above because the names of one row, such as qwen3_moe and qwen3_vl_moe, differ in them.
_DEFAULT_SIZES = {
    "num_key_value_heads": {
        2: "ernie4_5 glm glm4 internlm3 qwen3_5_moe_text qwen3_next starcoder2",
        4: "ernie4_5_moe gemma2 gemma4_text minimax_m3_vl_text qwen3_5_text qwen3_moe sarvam_moe "
        "smollm3 vaultgemma",
        8: "exaone falcon_h1 glm4_moe gpt_oss hy_v3 jamba llama4_text minimax_m2 nemotron_h phimoe "
        "seed_oss solar_open",
    },
    "moe_intermediate_size": {
        512: "qwen3_next",
        768: "qwen3_moe",
        1024: "exaone_moe kimi_linear sarvam_moe",
        1408: "afmoe glm4_moe qwen2_moe",
        1536: "ernie4_5_moe glm4_moe_lite hy_v3",
        2048: "axk1 deepseek_v3 deepseek_v32 glm_moe_dsa mimo_v2_flash sarvam_mla",
        7688: "nemotron_h",
    },
    "index_topk": {2048: "deepseek_v32 glm_moe_dsa"},
}
# LLaVA's config names only the fields in which its language model differs from the 7B one.
_LLAVA_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
# Fields that give away layers which a family with plain attention would be miscounted without.
_UNCOUNTED_FIELDS = {
    "state-space layers": "mamba_d_state ssm_state_size state_size hybrid_override_pattern",
    "linear attention": "linear_attn_config linear_num_key_heads",
    "sparse attention": "index_topk",
    "layers that share a KV cache": "num_kv_shared_layers",
    "an encoder": "is_encoder_decoder",
}


def family_of(fields: Fields, outer: Fields) -> Family:
    """The family of a language model's fields. `outer` is the config that holds them."""
    name = fields.text("model_type") or outer.text("model_type")
    if name is None:
        raise fields.error("model_type", "is missing: is this a Hugging Face config.json?")
    if (family := FAMILIES.get(name)) is None:
        # No "did you mean": a newer generation is no misspelling, and must not be renamed.
        raise fields.error("model_type", f"{shown(name)} cannot be counted. {BY_SIZE_HINT}")
    is_plain = family.layout is layouts.standard and family.attention is blocks.grouped
    if is_plain and family.recurrent is None:
        for what, keys in _UNCOUNTED_FIELDS.items():
            if key := next(filter(fields.values.get, keys.split()), None):
                raise fields.error(key, f"shows {what}, which {name} does not have. {BY_SIZE_HINT}")
    if (outer.text("model_type") or "").startswith("llava") and name in ("llama", "mistral"):
        wider = {"intermediate_size": 14336} if name == "mistral" else {}
        return structs.replace(family, defaults=_LLAVA_DEFAULTS | wider | family.defaults)
    sizes = {
        key: size
        for key, by_size in _DEFAULT_SIZES.items()
        for size, names in by_size.items()
        if name in names.split()
    }
    return structs.replace(family, defaults=sizes | family.defaults)

"""Model configs, written out from the dimensions that their makers publish."""

import json

from gpu_regime.roofline.model_config import model_from_text

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
# Small enough to count by hand. A layer has 2*64*16*(4+2) = 12,288 parameters in attention and
# 3*64*128 = 24,576 in its MLP, and each embedding table has 6,400.
TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
}
TINY_ATTENTION = 4 * 12_288
TINY_MLP = 4 * 24_576
TINY_TABLE = 6_400
TINY_MOE = TINY | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
TINY_MLA = TINY | {
    "model_type": "deepseek_v3",
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_INDEXER = {"index_topk": 8, "index_n_heads": 2, "index_head_dim": 4}
TINY_FAMILIES = {
    "linear": TINY
    | {
        "model_type": "qwen3_5_text",
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_conv_kernel_dim": 4,
    },
    "state space": TINY_MOE
    | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*E-",
        "head_dim": 16,
        "moe_intermediate_size": 128,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 16,
        "n_groups": 1,
        "conv_kernel": 4,
        "mamba_ssm_cache_dtype": "float32",
    },
    "sparse": TINY_MLA | _INDEXER | {"model_type": "glm_moe_dsa"},
    "compressed": TINY_MLA
    | _INDEXER
    | {
        "model_type": "deepseek_v4",
        "head_dim": 16,
        "o_lora_rank": 8,
        "o_groups": 2,
        "sliding_window": 16,
        "compress_ratios": [0, 4, 128, 4],
    },
    "shared": TINY
    | {
        "model_type": "gemma4_text",
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 0,
    },
    "pruned": TINY
    | {
        "model_type": "nemotron-nas",
        "num_hidden_layers": 2,
        "block_configs": [
            {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 1.5}},
            {"attention": {"no_op": True}, "ffn": {"no_op": True}},
        ],
    },
}


def model_of(config, dtype=None, kv_dtype=None, **changes):
    settings = {"config": config | changes, "dtype": dtype, "kv_dtype": kv_dtype}
    return model_from_text(json.dumps(settings))

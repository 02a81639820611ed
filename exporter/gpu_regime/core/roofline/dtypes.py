"""The same model with its weights or its KV cache in another dtype."""

from msgspec import structs

from gpu_regime.core.roofline.models import PRECISIONS, Attention, Model, Weights


def unquantised_bytes(dtype: str) -> float:
    """For each parameter of what quantisation leaves as it is."""
    return max(PRECISIONS[dtype].bits, 16) / 8 if dtype in PRECISIONS else 2


def table_bytes(dtype: str) -> float:
    """For each parameter of the head and the embeddings. Only GGUF's formats quantise them."""
    is_gguf = dtype.startswith("q") and dtype in PRECISIONS
    return PRECISIONS[dtype].bits / 8 if is_gguf else unquantised_bytes(dtype)


def with_dtype(model: Model, dtype: str) -> Model:
    """`dtype` is a key of PRECISIONS. A checkpoint already in it keeps the parts that it spares."""
    if dtype == model.dtype:
        return model
    precision = PRECISIONS[dtype]
    packed = precision.bits / 8
    dense, routers, experts = model.dense.parameters, model.router_parameters, model.experts
    if experts:
        routed = experts.weights.parameters
        experts = structs.replace(experts, weights=Weights(routed, routed * packed))
    return structs.replace(
        model,
        dtype=dtype,
        arithmetic=precision.arithmetic,
        dense=Weights(dense, routers * unquantised_bytes(dtype) + (dense - routers) * packed),
        head=Weights(model.head.parameters, model.head.parameters * table_bytes(dtype)),
        experts=experts,
    )


def with_kv_dtype(model: Model, dtype: str) -> Model:
    def converted(attention: Attention) -> Attention:
        return attention if attention.fixed_dtype else structs.replace(attention, kv_dtype=dtype)

    return structs.replace(
        model,
        attention=model.attention and converted(model.attention),
        more_attention=tuple(map(converted, model.more_attention)),
    )

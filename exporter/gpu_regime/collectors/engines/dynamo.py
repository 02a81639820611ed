"""A Dynamo worker. Its page holds its engine's own metrics, which that engine's reader reads."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader
from gpu_regime.core.engines import Role

# Of the endpoints that this worker itself serves. Its router's series may name other components.
_SIGNS = ("dynamo_component_requests_total", "dynamo_component_inflight_requests")
_NO_ENGINE = (
    "This Dynamo worker passes on none of its engine's metrics: "
    "switch them on in the engine, as with SGLang's --enable-metrics."
)


def role(page: Page, engine_signs: tuple[str, ...]) -> Role | None:
    """Decode workers and those that do both phases share a name, so only prefill can be told."""
    names = (*engine_signs, *_SIGNS)
    component = next(filter(None, (page.label(name, "dynamo_component") for name in names)), None)
    return Role.PREFILL if component == "prefill" else None


READER = Reader(
    "dynamo",
    _SIGNS,
    (),
    lambda _: PageReading((), no_phase=_NO_ENGINE),
    command=r"dynamo\.(?:vllm|sglang|trtllm)",
    words="ai-dynamo",
)

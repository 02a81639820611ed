"""A Dynamo worker. Its page holds its engine's own metrics, which that engine's reader reads."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader, live
from gpu_regime.core.engines import Role

_NO_ENGINE = (
    "This Dynamo worker passes on none of its engine's metrics: "
    "switch them on in the engine, as with SGLang's --enable-metrics."
)


class Dynamo(Reader):
    kind = "dynamo"
    command = r"dynamo\.(?:vllm|sglang|trtllm)"
    words = "ai-dynamo"
    # Of the endpoints that this worker serves. Its router's series may name other components.
    requests = live("dynamo_component_requests_total", "dynamo_component_inflight_requests")
    signs = (requests,)

    def read(self, _page: Page) -> PageReading:
        return PageReading((), no_phase=_NO_ENGINE)


def role(page: Page, engine: Page, reader: Reader) -> Role | None:
    """Decode workers and those that do both phases share a name, so only prefill can be told."""
    label = "dynamo_component"
    component = engine.label(label, *reader.signs) or page.label(label, Dynamo.requests)
    return Role.PREFILL if component == "prefill" else None

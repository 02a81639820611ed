"""Text Embeddings Inference. It is recognised only so that no decode is expected of it."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader, live
from gpu_regime.core.engines import Role


class Tei(Reader):
    kind = "tei"
    command = "text-embeddings-router"
    words = r"text-embeddings|\btei\b"
    requests = live("te_queue_size", "te_request_count")
    signs = (requests,)

    def read(self, _page: Page) -> PageReading:
        return PageReading((), role=Role.PREFILL)

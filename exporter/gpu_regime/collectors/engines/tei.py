"""Text Embeddings Inference. It is recognised only so that no decode is expected of it."""

from gpu_regime.collectors.engines.page import PageReading, Reader, live
from gpu_regime.core.engines import Role


class Tei:
    requests = live("te_queue_size", "te_request_count")


READER = Reader(
    "tei",
    Tei,
    (Tei.requests,),
    lambda _: PageReading((), role=Role.PREFILL),
    command="text-embeddings-router",
    words=r"text-embeddings|\btei\b",
)

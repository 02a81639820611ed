"""Text Embeddings Inference. It is recognised only so that no decode is expected of it."""

from gpu_regime.collectors.engines.page import PageReading, Reader
from gpu_regime.core.engines import Role

READER = Reader(
    "tei",
    ("te_queue_size", "te_request_count"),
    (),
    lambda _: PageReading((), role=Role.PREFILL),
    command="text-embeddings-router",
    words=r"text-embeddings|\btei\b",
)

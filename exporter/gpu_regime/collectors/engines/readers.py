"""The table of engines, and from a page to a sample."""

import functools
import re

from gpu_regime.collectors.engines import dynamo, llamacpp, sglang, tei, tgi, triton, trtllm, vllm
from gpu_regime.collectors.engines.page import Page, Reader
from gpu_regime.collectors.metrics_parser import PageError, Picker
from gpu_regime.core.engines import EngineSample

# The first whose signs are on a page reads it.
_ENGINES: tuple[type[Reader], ...] = (
    *(vllm.Vllm, vllm.Ray, vllm.RayBeforeOpenTelemetry, sglang.Sglang, tgi.Tgi, llamacpp.LlamaCpp),
    *(trtllm.TrtLlm, triton.Triton, vllm.Nim, tei.Tei, dynamo.Dynamo),
)
READERS = [engine(prefix) for engine in _ENGINES for prefix in engine.prefixes]
SERVER_COMMAND = re.compile("|".join({each.command for each in READERS} - {""}))
ENGINE_WORD = re.compile("|".join({each.words for each in READERS} - {""}), re.IGNORECASE)


class EmptyPageError(PageError):
    pass


def read_page(body: bytes, at: float) -> EngineSample:
    """A sample that has no engine id yet. Raises PageError."""
    if not body or body.isspace():
        raise EmptyPageError("the page is empty, as some engines' are until their first request")
    page = Page(_picker().pick(body))
    for reader in READERS:
        own = page.without_prefix(reader.prefix)
        if own.has(*reader.signs):
            reading = reader.read(own)
            return EngineSample(
                "",
                at,
                reader.kind,
                reading.model_name,
                reading.ranks,
                role=dynamo.role(page, own, reader) or reading.role,
                no_phase=reading.no_phase,
                closed_requests_total=vllm.closed_requests(page) if reader.kind == "vllm" else None,
                ignored=tuple(sorted(page.ignored)),
            )
    raise PageError("the page has no metrics of a known engine")


@functools.cache
def _picker() -> Picker:
    figures = (vllm.HTTP_REQUESTS, *(x for reader in READERS for x in reader.figures().values()))
    return Picker(name for each in figures for name in each.names)

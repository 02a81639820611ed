"""The table of engines, and from a page to a sample."""

import functools
from collections.abc import Mapping

from gpu_regime.collectors.engines import dynamo, llamacpp, sglang, tei, tgi, triton, trtllm, vllm
from gpu_regime.collectors.engines.page import Page
from gpu_regime.collectors.metrics_parser import PageError, Picker, Series
from gpu_regime.core.engines import EngineSample

# The first whose signs are on a page reads it.
READERS = (
    vllm.READER,
    *vllm.RAY_READERS,
    sglang.READER,
    tgi.READER,
    llamacpp.READER,
    trtllm.READER,
    triton.READER,
    vllm.NIM_READER,
    tei.READER,
    dynamo.READER,
)


class EmptyPageError(PageError):
    pass


def read_page(body: bytes, at: float) -> EngineSample:
    """A sample that has no engine id yet. Raises PageError."""
    if not body or body.isspace():
        raise EmptyPageError("the page is empty, as some engines' are until their first request")
    return read_series(_picker().pick(body), at)


def series_names() -> dict[str, tuple[str, ...]]:
    """The series that are read, by kind of engine. The first of each shows that it is there."""
    return {reader.kind: (*reader.signs, *reader.names) for reader in READERS}


def read_series(series: Mapping[str, list[Series]], at: float) -> EngineSample:
    """As `read_page`, for one engine's series that came some other way, such as from Prometheus."""
    page = Page(series)
    for reader in READERS:
        if page.has(*reader.signs):
            reading = reader.read(page)
            return EngineSample(
                "",
                at,
                reader.kind,
                reading.model_name,
                reading.ranks,
                role=dynamo.role(page, reader.signs) or reading.role,
                no_phase=reading.no_phase,
                ignored=tuple(sorted(page.ignored)),
            )
    raise PageError("the page has no metrics of a known engine")


@functools.cache
def _picker() -> Picker:
    return Picker((name for names in series_names().values() for name in names), finite_only=False)

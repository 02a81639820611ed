"""A node whose users wait."""

from msgspec.structs import replace

from tests.support.reports import demo, with_gpu, with_node


def queueing(shortage):
    """GPU 0 decodes well, and its users wait."""
    report = demo(20)
    figures = {
        "waiting": 278,
        "running": 8,
        "first_token_seconds": 38,
        "inter_token_seconds": 0.072,
    }
    engine = replace(report.snapshot.gpus[0].engines[0], shortage=shortage, **figures)
    engines = tuple(engine if each.id == engine.id else each for each in report.snapshot.engines)
    return with_gpu(with_node(report, engines=engines), 0, engines=(engine,))

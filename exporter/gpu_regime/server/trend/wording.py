"""A change in a GPU's decode, in the words that the page and the terminal both show."""

from gpu_regime.server.trend.records import Change, Point


def before_and_now(change: Change, *, estimated: bool) -> str:
    sentences = []
    for when, state in (("Before", change.before), ("Now", change.now)):
        revision = f", on {state.revision or 'no known revision'}" * change.is_rollout
        sentences.append(f"{when}{revision}: {_figures(state.figures, estimated)}.")
    return " ".join(sentences)


def _figures(point: Point, estimated: bool) -> str:
    if point.inter_token_seconds:
        latency = f"{_figure(point.inter_token_seconds * 1000)} ms a token"
    elif point.token_seconds:
        latency = f"{_figure(point.token_seconds * 1000)} ms a token (decode only)"
    else:
        latency = None
    parts = (
        latency,
        point.batch and f"batch {_figure(point.batch)}",
        point.tokens_per_second and f"{_figure(point.tokens_per_second)} tokens/s",
        point.dram_ratio is not None and f"dram% {'about ' * estimated}{point.dram_ratio:.0%}",
    )
    return ", ".join(each for each in parts if each) or "no figure"


def _figure(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0") if value < 10 else f"{value:,.0f}"

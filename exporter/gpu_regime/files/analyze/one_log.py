"""Plays one log or recording through the pipeline, and sums it up."""

from collections.abc import Sequence

from gpu_regime.core.errors import InputError
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.files.played import play_all
from gpu_regime.files.summary import Summary, summarize
from gpu_regime.system.textfiles import Progress


def analyze(
    paths: str | Sequence[str],
    sample_interval_seconds: float | None = None,
    progress: Progress | None = None,
    columns: str | None = None,
) -> tuple[Summary, list[str]]:
    """The summary of a log, and notes on what was assumed or left out. Raises InputError."""
    all_played = play_all(
        [paths] if isinstance(paths, str) else paths,
        sample_interval_seconds=sample_interval_seconds,
        progress=progress,
        columns=columns,
    )
    played = next(all_played)
    if other := next(all_played, None):
        raise InputError(
            f"{played.name} and {other.name} are not different metrics of the same GPUs at the "
            "same time; analyze one at a time, or give them all to gpu-regime report"
        )
    summary = summarize(Profiler(by_gpu=True).add_all(played.ticks))
    if not summary.gpus:
        raise InputError(f"{played.name}: holds no samples of any GPU")
    return summary, played.notes_on_samples()

"""A log's lines through the real pipeline, as `analyze` does it."""

from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.settings import Settings, paced
from gpu_regime.files.logs import open_logs
from gpu_regime.files.played import play_all
from gpu_regime.files.summary import summarize


def open_log(name, lines, **options):
    return next(open_logs([(name, lines)], **options))


def play(path, **options):
    return next(play_all([path], **options))


def ticks_of(log):
    settings = paced(Settings(), log.interval_seconds)
    return ((observation, settings) for observation in log.observations)


def summary_of(log):
    return summarize(Profiler().add_all(ticks_of(log)))


def summary_of_log(lines):
    return summary_of(open_log("log", lines))

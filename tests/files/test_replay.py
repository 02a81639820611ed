import os

import pytest

from gpu_regime.core.errors import InputError
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.settings import Settings
from gpu_regime.files.recording.format import TickEncoder, header_line
from gpu_regime.files.replay import Replay
from gpu_regime.server.config.reload import Reloader
from tests.support.clock import RacingClock
from tests.support.demo import demo_observations, snapshots


async def replay(path, ticks):
    clock, pipeline = RacingClock(), Pipeline()
    observations = Replay(str(path), Reloader(None), clock).observations()
    return [pipeline.step(*await anext(observations)) for _ in range(ticks)], clock


def smi_log(path, times):
    rows = "".join(f"{1_800_000_000 + time}, 0, 100 %, 97 %\n" for time in times)
    path.write_text(f"timestamp, index, utilization.gpu [%], utilization.memory [%]\n{rows}")
    return path


async def test_a_recording_replays_to_the_verdicts_that_it_had_live(tmp_path):
    observations, encoder = demo_observations(50), TickEncoder()
    path = tmp_path / "incident"
    path.write_bytes(header_line(Settings()) + b"".join(map(encoder.line, observations)))
    replayed, _ = await replay(path, 50)

    def verdicts(played):
        return [[(gpu.verdict, gpu.decode) for gpu in each.gpus] for each in played]

    assert verdicts(replayed) == verdicts(snapshots(observations))


async def test_a_log_plays_at_its_own_pace_and_then_starts_over(tmp_path):
    played, clock = await replay(smi_log(tmp_path / "log", range(10)), 25)
    assert clock.now - 1000 == pytest.approx(25)
    assert played[-1].gpus[0].state_seconds["memory"] == pytest.approx(25)
    assert played[-1].last_sample_time == clock.wall()


async def test_starting_over_invents_no_bursts(tmp_path):
    (tmp_path / "log").write_text("gpu_util,mem_util\n" + "100,97\n" * 4 + "0,0\n" * 7)
    played, _ = await replay(tmp_path / "log", 66)
    verdicts = [each.gpus[0].verdict for each in played]
    assert verdicts == verdicts[:11] * 6
    assert "latency" not in {each.regime for each in verdicts}


async def test_the_notes_say_that_it_loops_and_has_no_timestamps(tmp_path):
    (tmp_path / "log").write_text("gpu_util\n" + "100\n" * 7)
    source = Replay(str(tmp_path / "log"), Reloader(None), RacingClock())
    assert "no timestamps" in source.notes()[1]
    observations = source.observations()
    for _ in range(8):
        await anext(observations)
    assert "starts over when it ends, every 7 s" in source.notes()[0]


async def test_a_slow_log_loses_none_of_its_time(tmp_path):
    played, _ = await replay(smi_log(tmp_path / "log", range(0, 300, 15)), 20)
    assert played[-1].gpus[0].state_seconds["memory"] == pytest.approx(20 * 15)


async def test_a_night_missing_from_a_log_is_neither_waited_for_nor_counted(tmp_path):
    played, clock = await replay(smi_log(tmp_path / "log", [*range(10), *range(40000, 40010)]), 20)
    assert clock.now - 1000 == pytest.approx(19 + 3)
    assert sum(played[-1].gpus[0].state_seconds.values()) == pytest.approx(20)


@pytest.mark.parametrize("content", [b"", b"hello\n", header_line(Settings())])
def test_a_file_with_no_samples_is_refused_before_anything_listens(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(InputError, match=str(tmp_path / "log")):
        Replay(str(tmp_path / "log"), Reloader(None), RacingClock())


def test_a_pipe_is_refused_since_it_cannot_be_played_again(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in ("-", str(tmp_path / "pipe")):
        with pytest.raises(InputError, match="needs a file, not a pipe"):
            Replay(path, Reloader(None), RacingClock())

import json

from msgspec.structs import replace

from gpu_regime.clock_test import journal, obstacles
from gpu_regime.core.clock_test_settings import ClockTestSettings
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from tests.support.clock_rig import WEEKLY


def test_obstacles_are_named_and_nothing_is_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(obstacles, "missing_privilege", lambda *_: None)
    options = ClockTestSettings(maintenance_windows=WEEKLY)
    ready = Settings(state_dir=str(tmp_path / "state"), perturbation=options)
    assert obstacles.obstacles(ready) == []
    assert not list(tmp_path.iterdir())

    def obstacle(**changes):
        [only] = obstacles.obstacles(replace(ready, **changes))
        return only

    assert "maintenance_windows" in obstacle(perturbation=ClockTestSettings())
    assert "5 intervals" in obstacle(interval=Duration(10))
    (tmp_path / "state").touch()
    assert "cannot be written" in obstacle()
    entry = {"version": 1, "boot_id": journal.boot_id(), "uuids": ["GPU-0"], "restore_mhz": None}
    entry |= {"written_at": 0, "deadline_monotonic": 0, "low_mhz": 1485}
    (tmp_path / journal.JOURNAL).write_text(json.dumps(entry))
    assert "restore-clocks" in obstacle(state_dir=str(tmp_path))
    (tmp_path / journal.JOURNAL).write_text("{")
    assert "damaged" in obstacle(state_dir=str(tmp_path))

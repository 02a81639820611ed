import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from tests.support.components import ROOT

ENGINE = "engines:\n- url: http://127.0.0.1:8000/metrics\n"
WINDOWS = "perturbation:\n  maintenance_windows:\n"
BAD = {
    "no GPUs": (f"{ENGINE}  gpus: []", ":3: engines[0].gpus: names no GPU"),
    "quoted index": (f"{ENGINE}  gpus: ['0']", ":3: engines[0].gpus[0]: '0' is neither an index"),
    "negative index": ("gpus: [{match: [0, -1]}]", ":1: gpus[0].match[1]: -1 is neither"),
    "same engine twice": (
        f"{ENGINE}  gpus: [0]\n- {{url: 'http://127.0.0.2:8000/', gpus: [1]}}",
        ':4: engines[1].name: another engine is "engine-8000" too',
    ),
    "absent model": (
        f"{ENGINE}  gpus: [0]\n  model: /absent/config.json",
        ":4: engines[0].model: /absent/config.json",
    ),
    "unknown zone": (
        WINDOWS + "  - {cron: '0 3 * * 0', duration: 1h, timezone: Europe/Berlim}",
        ':3: perturbation.maintenance_windows[0].timezone: unknown zone "Europe/Berlim" (did you',
    ),
    "escape sequence in a key": ('"\\e[2J": 1', "\\x1b[2J: unknown key"),
}


def check(path):
    return CliRunner().invoke(main, ["check-config", str(path)])


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.yaml")), ids=lambda p: p.name)
def test_each_example_passes(path):
    result = check(path)
    assert (result.exit_code, result.output.splitlines()[0]) == (0, f"{path}: OK")


def test_it_shows_the_engines_and_the_next_windows():
    output = check(ROOT / "config/clock-test.yaml").output
    assert "engine engine-8000: http://127.0.0.1:8000/metrics on GPU 0, 1" in output
    assert "clock test: dry run" in output
    assert output.count("    Sun ") == 5


@pytest.mark.parametrize(("text", "message"), BAD.values(), ids=BAD)
def test_a_setting_that_cannot_be_used_exits_2_with_its_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    result = check(tmp_path / "c.yaml")
    assert result.exit_code == 2
    assert message in result.stderr

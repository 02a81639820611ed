import pytest

from gpu_regime.core.quantities import percent
from gpu_regime.terminal.drawing import fields, show, table

NAME = "[bold]:smile:\x1b[2J\u202e"


def test_other_peoples_text_stays_text_wherever_it_stands(capsys):
    show([NAME, table([NAME], [[NAME]], "<"), fields([(NAME, NAME)])])
    assert capsys.readouterr().out.count(r"[bold]:smile:\x1b[2J\u202e") == 5


def test_a_narrow_screen_folds_names_and_keeps_figures_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    show([table(["name", "hours"], [["x" * 30, "1,234,567"]], "<>")])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "xxxxxxxxx  1,234,567"
    assert "".join(lines).count("x") == 30
    assert lines == [line.rstrip() for line in lines]


@pytest.mark.parametrize(
    ("ratio", "written"), [(None, "-"), (0, "0%"), (0.007, "0.7%"), (0.0099, "1%"), (0.704, "70%")]
)
def test_a_small_share_is_not_written_as_none(ratio, written):
    assert percent(ratio) == written


def test_no_column_is_lost_on_a_screen_too_narrow_for_the_figures(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "12")
    show([table(["regime", "hours", "cost"], [["memory", "1,234,567", "7,654,321"]], "<>>")])
    assert capsys.readouterr().out.splitlines()[1].split() == ["memory", "1,234,567", "7,654,321"]

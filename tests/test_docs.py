"""The references stay complete, and the links stay alive."""

import re

import pytest
from msgspec import inspect

from gpu_regime.cli import COMMANDS, main
from gpu_regime.core.metric_specs import PREFIX
from gpu_regime.core.settings import Settings
from gpu_regime.server.metrics.collector import GROUPS
from tests.support.components import ROOT
from tests.support.golden import assert_golden
from tests.support.public_names import setting_keys

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def test_the_metric_reference_is_the_catalogue():
    path = ROOT / "docs/reference/metrics.md"
    written, marker, _ = path.read_text().partition("-->\n")
    tables = ""
    for title, group in GROUPS.items():
        tables += f"\n## {title}\n\n| `{PREFIX}…` | labels | meaning |\n|---|---|---|\n"
        for metric in group:
            labels = ", ".join(["GPU"] * metric.per_gpu + [f"`{each}`" for each in metric.labels])
            tables += f"| `{metric.name.removeprefix(PREFIX)}` | {labels} | {metric.help} |\n"
    assert_golden(path, written + marker + tables)


def test_every_setting_is_in_a_table():
    rows = "\n".join(line for line in MANUAL.splitlines() if line.startswith("|"))
    settings = setting_keys(inspect.type_info(Settings))
    assert "engines[].tls.ca_file" in settings
    assert sorted(key for key in settings if f"`{key}`" not in rows) == []


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_flag_is_in_the_manual(name):
    flags = [flag for each in main.get_command(None, name).params for flag in each.opts]
    wanted = [f"gpu-regime {name}", *(flag for flag in flags if flag.startswith("--"))]
    assert [each for each in wanted if each not in MANUAL] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    dead = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            dead.append(f"{path}#{anchor}")
    assert dead == []

import itertools
import json
import re
import subprocess
import warnings

import pytest
import yaml

from gpu_regime.core.decode.records import Blindness
from gpu_regime.core.regime.records import REGIME_COLOURS, Source
from gpu_regime.fleet.service.metrics import WORKLOAD_METRICS
from gpu_regime.server.metrics.collector import CATALOGUE
from tests.support.components import ROOT, missing, program
from tests.support.dashboards import NAMES, load
from tests.support.prometheus import RULES_PATH, shipped_rules

with warnings.catch_warnings():
    # The SDK urges its second dashboard schema as it is imported. Ours is the classic one.
    warnings.filterwarnings("ignore", "Prefer using dashboardv2", DeprecationWarning)
    from grafana import fleet
    from grafana.generate import generated_files

BOARDS = {name: load(name) for name in NAMES}
PANELS = [panel for board in BOARDS.values() for panel in board["panels"]]
SCHEMA = ROOT / "grafana/schema"


def test_no_generated_file_is_out_of_date():
    files = generated_files()
    stale = [str(path) for path, text in files.items() if path.read_text() != text]
    assert not stale, "run make generate"
    folders = {path.parent for path in files if path.suffix == ".json"}
    assert {path for folder in folders for path in folder.iterdir()} <= files.keys()


@pytest.mark.parametrize("name", NAMES)
def test_panels_fill_the_grid_and_do_not_overlap(name):
    cells = [
        cell
        for at in (panel["gridPos"] for panel in BOARDS[name]["panels"])
        for cell in itertools.product(
            range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))


def test_every_panel_is_built_in_and_has_a_description_a_unit_and_the_chosen_data_source():
    for panel in PANELS:
        assert panel["type"] in TYPES, panel["title"]
        assert panel["description"], panel["title"]
        assert panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        assert {each["datasource"]["uid"] for each in (panel, *panel["targets"])} == {
            "${datasource}"
        }


def test_every_metric_that_is_read_exists():
    recorded = {
        rule.get("record") for group in shipped_rules()["groups"] for rule in group["rules"]
    }
    known = {metric.name for metric in CATALOGUE} | recorded | {"gpu_regime_node_retired"}
    known |= {f"gpu_regime_workload_{name}" for name in WORKLOAD_METRICS}
    known |= {"gpu_regime_fleet_stale", "gpu_regime_fleet_workloads"}
    text = json.dumps(BOARDS) + RULES_PATH.read_text()
    text += (ROOT / "deploy/keda/scaled-object.yaml").read_text()
    assert set(re.findall(r"(?:\w+:)?gpu_regime_[\w:]+", text)) <= known


def test_variables_enter_queries_only_as_escaped_text():
    for board in BOARDS.values():
        queries = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
        queries += [each["expr"] for each in board["annotations"].get("list", ())]
        queries += [each["query"] for each in board["templating"]["list"]]
        for query in queries:
            assert "$" not in re.sub(
                r'[=!]~`\$\{\w+:regex\}\|?`|\[\$__\w+(:2m)?\]|"\$1', "", query
            ), query


def test_every_link_leads_to_a_dashboard_and_sets_its_variables_encoded():
    variables = {
        board["uid"]: {each["name"] for each in board["templating"]["list"]}
        for board in BOARDS.values()
    }
    for board in BOARDS.values():
        links = re.findall(
            r'"url": "/d/([\w-]+)\?\$\{__url_time_range\}&([^"]+)"', json.dumps(board)
        )
        assert len(links) == json.dumps(board).count('"url"') > 0
        for uid, parts in links:
            for part in parts.split("&"):
                kept, filled = re.fullmatch(
                    r"\$\{(\w+):queryparam\}|var-(\w+)=\$\{__data.fields.\w+:percentencode\}", part
                ).groups()
                assert (kept or filled) in variables[uid]
                assert kept is None or kept in variables[board["uid"]]


def test_the_top_links_carry_no_node_or_gpu_which_might_be_all():
    for board in BOARDS.values():
        assert len(board["links"]) == len(BOARDS) - 1
        for link in board["links"]:
            assert not link["includeVars"]
            assert re.findall(r"(\w+):queryparam", link["url"]) == ["datasource", "cluster", "job"]


def test_each_regime_has_the_status_pages_colour_wherever_it_is_drawn():
    drawn = []
    for panel in PANELS:
        config = panel["fieldConfig"]
        if any(target["legendFormat"] == "{{regime}}" for target in panel["targets"]):
            drawn.append(
                {
                    each["matcher"]["options"]: each["properties"][0]["value"]["fixedColor"]
                    for each in config["overrides"]
                }
            )
        elif panel["type"] == "state-timeline":
            states = config["defaults"]["mappings"][0]["options"].values()
            drawn.append({each["text"]: each["color"] for each in states})
    assert drawn == [REGIME_COLOURS] * 3


def test_every_source_and_every_blindness_has_its_fix():
    assert fleet.EVIDENCE_FIXES.keys() == {*Source, "none"}
    assert fleet.BLINDNESS_FIXES.keys() == set(Blindness) - {Blindness.PREFILL_ROLE}


def test_provisioning_matches_the_compose_file():
    def read(path):
        return yaml.safe_load((ROOT / path).read_text())

    services = read("deploy/compose/compose.yaml")["services"]
    (source,) = read("grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    (provider,) = read("grafana/provisioning/dashboards/gpu-regime.yaml")["providers"]
    assert re.fullmatch(r"http://(\w+):9090", source["url"])[1] in services
    assert (
        f"../../grafana/dashboards:{provider['options']['path']}:ro"
        in services["grafana"]["volumes"]
    )


# Each panel type's module in @grafana/schema, and the type of its own field settings.
TYPES = {
    "bargauge": ("bargauge/panelcfg/x/BarGauge", "never"),
    "stat": ("stat/panelcfg/x/Stat", "never"),
    "state-timeline": ("statetimeline/panelcfg/x/StateTimeline", "state_timeline.FieldConfig"),
    "table": ("table/panelcfg/x/Table", "schema.TableFieldOptions"),
    "timeseries": ("timeseries/panelcfg/x/TimeSeries", "schema.GraphFieldConfig"),
    "xychart": ("xychart/panelcfg/x/XYChart", "xychart.FieldConfig"),
}
_PREAMBLE = """
import type * as schema from "@grafana/schema";
// JSON holds an enum's values, and Grafana fills in what is left out.
type Json<T> = T extends string ? `${T}` : T extends Array<infer E> ? Array<Json<E>>
    : T extends object ? { [K in keyof T]?: Json<T[K]> } : T;
"""


def _declarations(board):
    """(TypeScript type, JSON value) for the dashboard and each part that it leaves untyped."""
    # The published types lack these keys: a data source's own, and three of the CUE schema's.
    untyped = {"expr", "step", "titleFormat", "auto", "auto_count", "auto_min"}
    for kind, key in (("AnnotationQuery", "annotations"), ("VariableModel", "templating")):
        for each in board[key].get("list", ()):
            yield f"schema.{kind}", {k: v for k, v in each.items() if k not in untyped}
    yield "schema.Dashboard", board | {"annotations": {}, "templating": {}}
    for panel in board["panels"]:
        custom_type, config = TYPES[panel["type"]][1], panel["fieldConfig"]
        yield f"{panel['type'].replace('-', '_')}.Options", panel["options"]
        if "custom" in config["defaults"]:
            yield custom_type, config["defaults"]["custom"]
        for each in (one for override in config["overrides"] for one in override["properties"]):
            key = each["id"].removeprefix("custom.")
            yield "schema.FieldConfig" if key == each["id"] else custom_type, {key: each["value"]}


def test_the_json_has_the_types_that_grafana_publishes(tmp_path):
    if not (SCHEMA / "node_modules").is_dir():
        missing("@grafana/schema is not installed: npm ci --prefix grafana/schema")
    lines = _PREAMBLE.splitlines()
    for name, (path, _) in TYPES.items():
        module = f"@grafana/schema/dist/types/raw/composable/{path}PanelCfg_types.gen"
        lines.append(f'import type * as {name.replace("-", "_")} from "{module}";')
    # The last two show that the check can fail.
    wrong = [("stat.Options", {"graphMod": "none"}), ("stat.Options", {"graphMode": "nothing"})]
    sound = [each for board in BOARDS.values() for each in _declarations(board)]
    for number, (kind, value) in enumerate(sound + wrong):
        lines += ["// @ts-expect-error"] * (number >= len(sound))
        lines.append(f"export const c{number}: Json<{kind}> = {json.dumps(value)};")
    (tmp_path / "check.ts").write_text("\n".join(lines))
    (tmp_path / "node_modules").symlink_to(SCHEMA / "node_modules")
    options = ["--noEmit", "--strict", "--skipLibCheck", "--lib", "es2020", "check.ts"]
    command = [program("node"), SCHEMA / "node_modules/typescript/bin/tsc", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr

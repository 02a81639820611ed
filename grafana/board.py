"""What the three dashboards have in common: variables, annotations, links and the JSON."""

import json
from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

from grafana.panels import DATASOURCE, Panel
from grafana.queries import OWNER, drill_down, select

FLEET_UID, GPU_UID, DECODE_UID = "gpu-regime-fleet", "gpu-regime-gpu", "gpu-regime-decode"
GPU_LINK = drill_down(GPU_UID, node="node", gpu="gpu")
_TITLES = {FLEET_UID: "Fleet", GPU_UID: "GPU", DECODE_UID: "Decode health"}
# Without a version, Grafana reads an XY chart's options as those of the old chart and fails.
_XY_CHART_VERSION = "12.1.0"


def variable(name: str, label: str, query: str, *, many: bool) -> dashboard.QueryVariable:
    built = (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(DATASOURCE)
        .query(query)
        .regex("/^[^`]*$/")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )
    if many:
        # .* also matches series that lack the label.
        everything = model.VariableOption(text="All", value="$__all")
        built.multi(True).include_all(True).all_value(".*").current(everything)
    return built


def owner_variable(name: str, label: str, *within: str, many: bool) -> dashboard.QueryVariable:
    own_label = "workload_namespace" if name == "namespace" else name
    return variable(name, label, f"label_values({select(OWNER, *within)}, {own_label})", many=many)


def annotation(name: str, expr: str, title: str, colour: str) -> dashboard.AnnotationQuery:
    """`title` may hold only labels whose values are ours: Grafana shows it as HTML."""
    return (
        dashboard.AnnotationQuery()
        .name(name)
        .datasource(DATASOURCE)
        .enable(True)
        .icon_color(colour)
        .expr(expr)
        .step("15s")
        .title_format(title)
    )


def render(
    uid: str,
    description: str,
    since: str,
    variables: Sequence[dashboard.QueryVariable],
    panels: Sequence[Panel],
    annotations: Sequence[dashboard.AnnotationQuery] = (),
) -> str:
    # A link carries only the variables that mean the same everywhere. Grafana would keep a Node of
    # All for the GPU dashboard, which would then show GPU 0 of every node as one.
    shared = "&".join(f"${{{name}:queryparam}}" for name in ("datasource", "cluster", "job"))
    others = [
        dashboard.DashboardLink(title)
        .type(model.DashboardLinkType.LINK)
        .icon("dashboard")
        .url(f"/d/{other}?${{__url_time_range}}&{shared}")
        for other, title in _TITLES.items()
        if other != uid
    ]
    jobs = f"label_values({OWNER}{{cluster=~`${{cluster:regex}}`}}, job)"
    builder = (
        dashboard.Dashboard(f"gpu-regime / {_TITLES[uid]}")
        .uid(uid)
        .description(description)
        .tags(["gpu-regime"])
        .time(f"now-{since}", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .links(list(others))
        .annotations(list(annotations))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(variable("cluster", "Cluster", f"label_values({OWNER}, cluster)", many=True))
        # One at a time, since two jobs may scrape the same GPUs.
        .with_variable(variable("job", "Job", jobs, many=False))
    )
    for each in variables:
        builder.with_variable(each)
    for number, panel in enumerate(panels, 1):
        builder.with_panel(panel.id(number))

    document = json.loads(JSONEncoder().encode(builder.build()))
    for panel_json in document["panels"]:
        if panel_json["type"] == "xychart":
            panel_json["pluginVersion"] = _XY_CHART_VERSION
    # The SDK always sets this, and newer Grafanas then fold the control away into a menu.
    for control in (*document["links"], *document["annotations"].get("list", ())):
        del control["placement"]
    return json.dumps(document, indent=2, sort_keys=True) + "\n"

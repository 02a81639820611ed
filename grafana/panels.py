"""The few kinds of panel that we use, each with a description and a unit."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import TypeAlias, TypeVar

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
    xychart,
)
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.xychart import SeriesMapping, XYShowMode
from msgspec import Struct

from gpu_regime.core.regime.records import REGIME_COLOURS

DATASOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")
RATIO = "percentunit"
GUIDE_COLOUR = "#868D99"

Panel: TypeAlias = (
    bargauge.Panel
    | stat.Panel
    | statetimeline.Panel
    | table.Panel
    | timeseries.Panel
    | xychart.Panel
)
_Panel = TypeVar("_Panel", bound=Panel)


class Figure(Struct, frozen=True):
    """A table's column of numbers."""

    title: str
    expr: str
    unit: str
    decimals: int | None = None


def over_time(expr: str, legend: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expr).legend_format(legend).range()


def now(expr: str, legend: str = "") -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expr).legend_format(legend).instant()


def setting(name: str, value: object) -> model.DynamicConfigValue:
    return model.DynamicConfigValue(name, value)


def fixed(colour: str) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(colour)


def steps(*levels: tuple[float | None, str]) -> dashboard.ThresholdsConfig:
    """Each colour holds from its level up. The first level is None."""
    found = [model.Threshold(value, colour) for value, colour in levels]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(found)


def words(texts: Mapping[str, str], colours: Mapping[str, str] | None = None) -> model.ValueMap:
    results = {
        value: model.ValueMappingResult(text, (colours or {}).get(value), index=index)
        for index, (value, text) in enumerate(texts.items())
    }
    return model.ValueMap(options=results)


def in_regime_colours(panel: _Panel) -> _Panel:
    for regime, colour in REGIME_COLOURS.items():
        panel.override_by_name(regime.value, [setting("color", fixed(colour).build())])
    return panel


def _filled(
    panel: _Panel, title: str, text: str, unit: str, queries: Sequence[prometheus.Dataquery]
) -> _Panel:
    panel.title(title).description(text).datasource(DATASOURCE).unit(unit).span(12).height(8)
    for letter, query in zip(ascii_uppercase, queries, strict=False):
        panel.with_target(query.ref_id(letter).datasource(DATASOURCE))
    return panel


def _legend(show: bool = True) -> common.VizLegendOptions:
    return (
        common.VizLegendOptions()
        .show_legend(show)
        .display_mode(style.LegendDisplayMode.LIST)
        .placement(style.LegendPlacement.BOTTOM)
    )


def _tooltip(mode: style.TooltipDisplayMode) -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(mode).sort(style.SortOrder.DESCENDING)


def _last() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def lines(title: str, text: str, unit: str, *queries: prometheus.Dataquery) -> timeseries.Panel:
    return (
        _filled(timeseries.Panel(), title, text, unit, queries)
        .min(0)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .legend(_legend())
        .tooltip(_tooltip(style.TooltipDisplayMode.MULTI))
    )


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(style.StackingMode.NORMAL).group("A")
    return panel.stacking(stacking).fill_opacity(80).line_width(0)


def dashed(panel: timeseries.Panel, letter: str) -> timeseries.Panel:
    """Draws that query's series as a limit, not a measurement."""
    dashes = style.LineStyle(fill="dash", dash=[10, 10])
    return panel.override_by_query(letter, [setting("custom.lineStyle", dashes)])


def marked(
    panel: timeseries.Panel,
    mode: style.GraphThresholdsStyleMode,
    *levels: tuple[float | None, str],
) -> timeseries.Panel:
    look = common.GraphThresholdsStyleConfig().mode(mode)
    return panel.max(1).thresholds(steps(*levels)).thresholds_style(look)


def number(title: str, text: str, unit: str, expr: str) -> stat.Panel:
    return (
        _filled(stat.Panel(), title, text, unit, [now(expr)])
        .reduce_options(_last())
        .graph_mode(style.BigValueGraphMode.NONE)
        .thresholds(steps((None, "text")))
        .span(6)
        .height(4)
    )


def bars(title: str, text: str, unit: str, query: prometheus.Dataquery) -> bargauge.Panel:
    return (
        _filled(bargauge.Panel(), title, text, unit, [query])
        .min(0)
        .reduce_options(_last())
        .orientation(style.VizOrientation.HORIZONTAL)
        .display_mode(style.BarGaugeDisplayMode.BASIC)
        # A lone bar has no name unless one is set.
        .display_name("${__field.labels.regime}")
    )


def timeline(
    title: str, text: str, query: prometheus.Dataquery, states: model.ValueMap
) -> statetimeline.Panel:
    return (
        _filled(statetimeline.Panel(), title, text, "none", [query])
        .mappings([states])
        .color_scheme(fixed(GUIDE_COLOUR))
        .legend(_legend())
        .tooltip(_tooltip(style.TooltipDisplayMode.SINGLE))
    )


def rows(
    title: str, text: str, labels: Mapping[str, str], *figures: Figure, sort_by: str = ""
) -> table.Panel:
    """Columns of labels, then of figures. A figure with no title only brings its labels.

    The default unit is `string` so that labels, and links made from them, stay as they are.
    """
    queries = [now(each.expr).format(PromQueryFormat.TABLE) for each in figures]
    panel = _filled(table.Panel(), title, text, "string", queries).filterable(True)
    names = dict(labels)
    for letter, each in zip(ascii_uppercase, figures, strict=False):
        if each.title:
            # Grafana leaves the letter off when only one query has an answer.
            names |= dict.fromkeys([f"Value #{letter}", *["Value"] * (letter == "A")], each.title)
            own = [setting("unit", each.unit), setting("decimals", each.decimals)]
            panel.override_by_name(each.title, [one for one in own if one.value is not None])
    arrangement = {
        "includeByName": dict.fromkeys(names, True),
        "indexByName": {name: index for index, name in enumerate(names)},
        "renameByName": names,
    }
    panel.with_transformation(model.DataTransformerConfig("merge", options={}))
    panel.with_transformation(model.DataTransformerConfig("organize", options=arrangement))
    if sort_by:
        order = {"sort": [{"field": sort_by.removeprefix("-"), "desc": sort_by.startswith("-")}]}
        panel.with_transformation(model.DataTransformerConfig("sortBy", options=order))
    return panel


def linked(panel: table.Panel, column: str, title: str, url: str) -> table.Panel:
    return panel.override_by_name(column, [setting("links", [{"title": title, "url": url}])])


def worded(panel: table.Panel, column: str, texts: Mapping[str, str]) -> table.Panel:
    """Shows a sentence in place of each of a column's values."""
    return panel.override_by_name(
        column, [setting("mappings", [words(texts)]), setting("custom.minWidth", 480)]
    )


def plane(
    title: str,
    text: str,
    axes: tuple[str, str],
    outline: Sequence[tuple[float, float]],
    points: prometheus.Dataquery,
) -> xychart.Panel:
    """Points over a fixed line. Each series has its x in a label, so that no join is needed."""
    corners = " or ".join(
        f'label_replace(label_replace(vector({y}), "x", "{x}", "", ""), "order", "{n:02}", "", "")'
        for n, (x, y) in enumerate(outline)
    )
    queries = [each.format(PromQueryFormat.TABLE) for each in (now(corners), points)]
    as_number = {"conversions": [{"targetField": "x", "destinationType": "number"}]}
    in_order = {"sort": [{"field": "order"}]}
    dots = [
        setting("displayName", axes[1]),
        setting("custom.show", XYShowMode.POINTS),
        setting("color", fixed("text").build()),
    ]
    return (
        _filled(xychart.Panel(), title, text, RATIO, queries)
        .with_transformation(model.DataTransformerConfig("convertFieldType", options=as_number))
        .with_transformation(model.DataTransformerConfig("sortBy", options=in_order))
        .mapping(SeriesMapping.AUTO)
        .series([xychart.XYSeriesConfig()])
        .show(XYShowMode.LINES)
        .color_scheme(fixed(GUIDE_COLOUR))
        .axis_label(axes[1])
        .override_by_name("x", [setting("custom.axisLabel", axes[0])])
        .override_by_name("Value #B", dots)
        .legend(_legend(show=False))
        .tooltip(_tooltip(style.TooltipDisplayMode.SINGLE))
    )


def at_x(x: str, y: str, labels: str) -> str:
    """`y`, with the value of `x` as a label. Both have one series for each set of `labels`."""
    return f'count_values by ({labels}) ("x", round({x}, 0.0001)) * on ({labels}) group_left () {y}'

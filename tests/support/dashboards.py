"""Runs the committed dashboards' queries in the way that Grafana would."""

import json
import re

from tests.support.components import ROOT

NAMES = ("fleet", "gpu", "decode")
_LABEL_VALUES = re.compile(r"label_values\((.+), (\w+)\)")


def load(name):
    return json.loads((ROOT / f"grafana/dashboards/gpu-regime-{name}.json").read_text())


def as_regex(value):
    """Grafana's `regex` format for a variable."""
    return re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", value)


class Viewer:
    """A dashboard over a time range. A variable not chosen is All, or else its first option."""

    def __init__(self, prometheus, name, start, end, step, **chosen):
        self.dashboard = load(name)
        self.options = {}
        self._prometheus, self._span, self._step = prometheus, {"start": start, "end": end}, step
        # Grafana's own formula, with the scrape interval that the provisioning file gives.
        self._values = {
            "$__rate_interval": f"{max(step + 15, 60)}s",
            "$__interval": f"{step}s",
            "$__range": f"{round(end - start)}s",
        }
        for variable in self.dashboard["templating"]["list"]:
            if variable["type"] == "query":
                self._resolve(variable, chosen.get(variable["name"]))

    def _resolve(self, variable, choice):
        selector, label = _LABEL_VALUES.fullmatch(self._filled(variable["query"])).groups()
        options = self._prometheus.api(
            f"label/{label}/values", **{"match[]": selector}, **self._span
        )
        self.options[variable["name"]] = options
        assert choice is None or choice in options, f"{choice!r} is not among {options}"
        if choice is None and variable["includeAll"]:
            value = variable["allValue"]
        else:
            value = as_regex(next(iter(options), "") if choice is None else choice)
        self._values[f"${{{variable['name']}:regex}}"] = value

    def _filled(self, query):
        return re.sub(r"\$__\w+|\$\{[^}]*\}", lambda found: self._values[found[0]], query)

    def run(self, target):
        """Of a panel's target, or of an annotation."""
        expr = self._filled(target["expr"])
        if target.get("instant"):
            return self._prometheus.api("query", query=expr, time=self._span["end"])["result"]
        return self._prometheus.api("query_range", query=expr, step=self._step, **self._span)[
            "result"
        ]

    def panel(self, title):
        """The results of each of its queries."""
        (panel,) = [each for each in self.dashboard["panels"] if each["title"] == title]
        return [self.run(target) for target in panel["targets"]]

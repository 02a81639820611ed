"""Narrows the rules to some jobs or clusters, as the chart's prometheusrule.yaml also does."""

import json
import re
from typing import Any

SERIES = re.compile(r"\b((?:\w+:)?gpu_regime_[\w:]+|up|kube_node_info)\b")
# These, and all that the fleet service's group reads, are not in the exporters' job.
_OF_ANOTHER_JOB = re.compile(r"(kube_node_info|gpu_regime_(?:node|fleet)_[\w:]+)\{@job\}")
_FLEET_GROUP = "gpu-regime.fleet"


def narrow(rules: dict[str, Any], job: str = "", cluster: str = "") -> None:
    """Makes each rule read only series whose labels match these regular expressions, if given."""
    of_cluster = [f"cluster=~{json.dumps(cluster)}"] if cluster else []
    of_job = [f"job=~{json.dumps(job)}", *of_cluster] if job else of_cluster
    for group in rules["groups"]:
        marks = {"{@job}": of_cluster if group["name"] == _FLEET_GROUP else of_job}
        for rule in group["rules"]:
            expr = _OF_ANOTHER_JOB.sub(r"\1{@cluster}", SERIES.sub(r"\1{@job}", rule["expr"]))
            for mark, matchers in (marks | {"{@cluster}": of_cluster}).items():
                expr = expr.replace(mark + "{", "{" + "".join(f"{each}, " for each in matchers))
                expr = expr.replace(mark, f"{{{', '.join(matchers)}}}" if matchers else "")
            rule["expr"] = expr

"""The templates with which Argo Rollouts and Flagger read deploy/rules/rollout.py's result."""

import textwrap

from deploy.rules.layout import lay_out
from deploy.rules.rollout import GATE
from deploy.rules.spec import WINDOW, minutes
from gpu_regime.core.slowdown import SLOWER_RATIO

NAME = "gpu-regime-decode"
_ADDRESS = "http://prometheus-operated.monitoring:9090"
_HEADER = (
    "# Generated from deploy/rules/gates.py by `make generate`. See docs/how-to/rollout-gate.md."
)
_LEAST_MINUTES = 3  # of the window


def _query(indent: int, **labels: str) -> str:
    """The median over the window, on the GPU model where it is worst."""
    series = f"{GATE}{{@}}"
    expr = f"""max(quantile_over_time(0.5, {series}[{WINDOW}])
        and {minutes(series, WINDOW)} >= {_LEAST_MINUTES})"""
    matchers = ", ".join(f'{label}="{value}"' for label, value in labels.items())
    return textwrap.indent(lay_out(expr).replace("@", matchers), " " * indent)


def argo() -> str:
    labels = {name: f"{{{{args.{name}}}}}" for name in ("namespace", "workload", "revision")}
    query = _query(12, workload_namespace=labels.pop("namespace"), **labels)
    return f"""{_HEADER}
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: {NAME}
spec:
  args:
    - name: namespace
    - name: workload
    - name: revision
    - name: prometheus
      value: {_ADDRESS}
    - name: slowest
      value: "{SLOWER_RATIO}"
  metrics:
    - name: decode-slowdown
      # Five minutes for the canary to warm up, and five to fill the query's window.
      initialDelay: 10m
      interval: 2m
      count: 4
      # It takes three of the four to pass. With no result, the rollout pauses for a person.
      failureLimit: 0
      inconclusiveLimit: 1
      successCondition: len(result) > 0 && result[0] <= {{{{args.slowest}}}}
      failureCondition: len(result) > 0 && result[0] > {{{{args.slowest}}}}
      provider:
        prometheus:
          address: "{{{{args.prometheus}}}}"
          query: |-
{query}
"""


def flagger() -> str:
    query = _query(4, workload_namespace="{{ namespace }}", workload="{{ target }}")
    return f"""{_HEADER}
# Give the Canary's metric a thresholdRange with max: {SLOWER_RATIO}.
apiVersion: flagger.app/v1beta1
kind: MetricTemplate
metadata:
  name: {NAME}
spec:
  provider:
    type: prometheus
    address: {_ADDRESS}
  query: |-
{query}
"""

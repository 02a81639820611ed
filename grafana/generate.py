"""Writes the dashboards, and copies them and the rules to the chart: python -m grafana.generate"""

from pathlib import Path

from grafana import decode, fleet, gpu
from grafana.queries import ROOT, RULES_PATH

_CHART_FILES = ROOT / "deploy/helm/gpu-regime/files"


def generated_files() -> dict[Path, str]:
    files = {_CHART_FILES / "alerts.yaml": RULES_PATH.read_text()}
    for name, board in {"fleet": fleet, "gpu": gpu, "decode": decode}.items():
        for folder in (ROOT / "grafana", _CHART_FILES):
            files[folder / f"dashboards/gpu-regime-{name}.json"] = board.render()
    return files


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

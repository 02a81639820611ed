"""The names that exist now. `python -m tests.support.public_names` prints one on each line."""

import json
import re
from pathlib import Path

import yaml
from click.testing import CliRunner
from msgspec import inspect

import gpu_regime
from gpu_regime.cli import COMMANDS, main
from gpu_regime.core.settings import Settings
from gpu_regime.server.web.routes import node_routes

PACKAGE = Path(gpu_regime.__file__).parent
ROOT = PACKAGE.parents[1]
LOG = "gpu,gpu_util,mem_util,throttle_reasons\n" + "0,98,95,0x4\n" * 5
KERNELS = """"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","gemv","Duration","us","10"
"0","gemv","Compute (SM) Throughput","%","12"
"0","gemv","DRAM Throughput","%","86"
"""
MODEL = ["--model", "8B", "--gpu-model", "H100 80GB HBM3", "--batch", "8", "--step-ms", "9"]


def setting_keys(kind, key=""):
    if isinstance(kind, inspect.StructType):
        prefix = f"{key}." if key else ""
        return {
            found for each in kind.fields for found in setting_keys(each.type, prefix + each.name)
        }
    if isinstance(kind, inspect.UnionType):
        found = set().union(*(setting_keys(each, key) for each in kind.types))
        return found - {key} or found
    if isinstance(kind, inspect.VarTupleType) and isinstance(kind.item_type, inspect.StructType):
        return setting_keys(kind.item_type, f"{key}[]")
    return {key}


def json_keys(value, path="", maps=()):
    """`maps` are the paths of objects whose keys are data."""
    if isinstance(value, list):
        return {key for each in value for key in json_keys(each, f"{path}[]", maps)}
    if not isinstance(value, dict) or path in maps:
        return set()
    paths = {f"{path}.{name}".lstrip("."): each for name, each in value.items()}
    return {key for name, each in paths.items() for key in {name} | json_keys(each, name, maps)}


def documented_api_keys():
    """A heading such as "### `gpus[].decode`" is the prefix of the keys in its table."""
    text = next((ROOT / "docs").rglob("api.md")).read_text().partition("\n## The document")[2]
    found, prefix = set(), ""
    for line in text.partition("\n## Notices")[0].splitlines():
        if heading := re.fullmatch(r"### `(.+)`", line):
            prefix = f"{heading[1]}."
        elif line.startswith("| `"):
            found |= {prefix + key for key in re.findall(r"`(.+?)`", line.split("|")[1])}
    return found


def _commands():
    for name in COMMANDS:
        yield f"command {name}"
        for each in main.get_command(None, name).params:
            yield from (f"flag {name} {flag}" for flag in each.opts if flag.startswith("-"))
            yield from [f"variable {name} {each.envvar}"] if each.envvar else []
    for name, arguments, text in (
        ("analyze", ["-"], LOG),
        ("kernels", ["-"], KERNELS),
        ("roofline", MODEL, ""),
    ):
        printed = CliRunner().invoke(main, [name, *arguments, "--json"], text).stdout
        yield from (f"json {name} {key}" for key in json_keys(json.loads(printed)))


def _metrics():
    """Other tests keep this page, and the API's reference, equal to what the daemon serves."""
    page = next((ROOT / "tests").rglob("golden.prom")).read_text()
    for name, labels in re.findall(r"^(\w+)(.*) \S+$", page, re.MULTILINE):
        yield f"metric {name}"
        yield from (f"label {name} {label}" for label in re.findall(r'[{,](\w+)="', labels))


def _deployment():
    for group in yaml.safe_load((ROOT / "deploy/rules/gpu-regime.rules.yaml").read_text())[
        "groups"
    ]:
        for rule in group["rules"]:
            yield f"alert {rule['alert']}" if "alert" in rule else f"record {rule['record']}"
            if url := rule.get("annotations", {}).get("runbook_url"):
                yield f"runbook {url.rpartition('/docs/')[2]}"
    values = yaml.safe_load((ROOT / "deploy/helm/gpu-regime/values.yaml").read_text())
    yield from (f"value {key}" for key in json_keys(values))
    for path in (ROOT / "grafana/dashboards").glob("*.json"):
        yield f"dashboard {json.loads(path.read_text())['uid']}"


def public_names():
    source = "\n".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    return {
        *_commands(),
        *_metrics(),
        *_deployment(),
        *(f"setting {key}" for key in setting_keys(inspect.type_info(Settings))),
        *(f"api {key}" for key in documented_api_keys()),
        *(f"route {each}" for each in node_routes(lambda: None)),
        *(f"annotation {each}" for each in re.findall(r'name="(gpu-regime/[\w-]+)"', source)),
    }


if __name__ == "__main__":
    print("\n".join(sorted(public_names())))  # noqa: T201

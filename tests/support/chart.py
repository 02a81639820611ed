"""The Helm chart, rendered."""

import json
import subprocess

import yaml

from tests.support.components import ROOT, program

CHART = ROOT / "deploy" / "helm" / "gpu-regime"


def helm(*arguments, examples=(), values=None):
    files = [f"--values={CHART / 'examples' / name}.yaml" for name in examples]
    return subprocess.run(
        [program("helm"), *arguments, *files, "--values=-"],
        input=values if isinstance(values, str) else json.dumps(values or {}),
        capture_output=True,
        text=True,
        check=False,
    )


def render(*examples, values=None):
    """The objects, by kind and name."""
    done = helm(
        "template", "gpu-regime", CHART, "-n", "gpu-regime", examples=examples, values=values
    )
    assert done.returncode == 0, done.stderr
    found = filter(None, yaml.load_all(done.stdout, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}

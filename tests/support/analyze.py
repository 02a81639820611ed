"""Runs `gpu-regime analyze --json` in this process."""

import json

from click.testing import CliRunner

from gpu_regime.cli.analyze import command


def analyzed(folder, lines):
    """The GPUs of a log with these lines."""
    path = folder / "log.txt"
    path.write_text("\n".join(lines) + "\n")
    result = CliRunner().invoke(command, ["--json", str(path)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["gpus"]

"""Finding the real programs and recordings that some tests need."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The folders of real recordings that have been asked for, which conftest.py counts.
RECORDINGS_ASKED_FOR = []
GPU_REGIME = str(Path(sys.executable).with_name("gpu-regime"))


def missing(what):
    """Skip for want of a component, unless this run has promised to have them all."""
    if os.environ.get("REQUIRE_COMPONENTS"):
        pytest.fail(f"{what}, and REQUIRE_COMPONENTS is set")
    pytest.skip(what)


def program(*names):
    """The path of the first of these names on PATH."""
    for name in names:
        if path := shutil.which(name):
            return path
    return missing(f"{names[0]} is not on PATH")


def recordings_dir():
    return Path(os.environ.get("RECORDINGS_DIR", ROOT.parent / "shared" / "data"))


def recordings(folder):
    """Other people's recordings, which their licences keep out of this repository."""
    RECORDINGS_ASKED_FOR.append(folder)
    path = recordings_dir() / folder
    if not path.is_dir():
        pytest.skip(f"third-party recordings are absent: RECORDINGS_DIR has no {folder}/")
    return path

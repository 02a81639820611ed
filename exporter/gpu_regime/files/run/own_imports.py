"""Keeps the command's PYTHONPATH out of our own imports, where a job's click.py would be ours.

Importing this module does it. Where gpu-regime itself is installed on PYTHONPATH, as with
environment modules, its dependencies are there too, and the path is left alone.
"""

import sys

# Python's own entries start with this one, whether or not the file exists.
_FIRST_STANDARD_ENTRY = f"python{sys.version_info.major}{sys.version_info.minor}.zip"

if sys.argv[1:2] == ["run"]:
    _ahead = next((at for at, p in enumerate(sys.path) if p.endswith(_FIRST_STANDARD_ENTRY)), 0)
    if __file__.rpartition("/gpu_regime/")[0] not in sys.path[:_ahead]:
        del sys.path[:_ahead]

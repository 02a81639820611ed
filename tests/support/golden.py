"""Files that change only on purpose. UPDATE_GOLDEN=1 rewrites them; then read the diff."""

import os


def assert_golden(path, text):
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text)
    assert path.read_text() == text, f"{path.name} is out of date: run `make generate`"

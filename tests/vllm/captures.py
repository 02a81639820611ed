"""Timed pages of the real vLLM, with its step log. `python -m tests.vllm.captures` makes them."""

import json
import lzma
import sys
import tempfile
import time
from pathlib import Path

from tests.vllm import clients
from tests.vllm.real import RealVllm
from tests.vllm.scenarios import LONG_RUNS, SCENARIOS, SERVERS

FOLDER = Path(__file__).with_name("captured")
_WARM_UP_SECONDS = 12
_SCRAPES = 35


def load(name):
    """The time and text of each page, and each rank's steps."""
    capture = json.loads(lzma.decompress((FOLDER / f"{name}.json.xz").read_bytes()))
    return capture["pages"], capture["steps"]


def save(name, pages, ranks):
    """Times start at 0. Comments, histogram buckets and all but vLLM's own series are left out."""
    zero = pages[0][0]

    def kept(page):
        lines = page.splitlines(keepends=True)
        dull = ("_bucket{", "_created{")
        return "".join(x for x in lines if x.startswith("vllm:") and not any(d in x for d in dull))

    def rounded(start, end, *others):
        return [round(each, 4) for each in (start - zero, end - zero, *others)]

    capture = {
        "pages": [(round(at - zero, 4), kept(page)) for at, page in pages],
        "steps": [[rounded(*row) for row in rows] for rows in ranks],
    }
    (FOLDER / f"{name}.json.xz").write_bytes(lzma.compress(json.dumps(capture).encode()))


def _capture(vllm, name):
    if run := LONG_RUNS.get(name):
        groups, stretches, warm_up = [run.clients], run.stretches, 1
    else:
        groups, stretches = SCENARIOS[name].users, [(_SCRAPES, SCENARIOS[name].costs)]
        warm_up = _WARM_UP_SECONDS
    pages = []
    with clients.running(vllm.port, groups):
        start = time.monotonic() + warm_up
        for scrapes, costs in stretches:
            vllm.set_costs(costs)
            for _ in range(scrapes):
                time.sleep(max(0, start + len(pages) - time.monotonic()))
                page = vllm.page()
                pages.append((time.monotonic(), page))
        time.sleep(1)
    save(name, pages, vllm.steps(start - 1, time.monotonic()))


def main(wanted):
    for server, flags in SERVERS.items():
        if names := [name for name in wanted if (SCENARIOS | LONG_RUNS)[name].server == server]:
            with tempfile.TemporaryDirectory() as folder, RealVllm(folder, flags) as vllm:
                for name in names:
                    _capture(vllm, name)


if __name__ == "__main__":
    main(sys.argv[1:] or [*SCENARIOS, *LONG_RUNS])

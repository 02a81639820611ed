"""The report for programs and spreadsheets."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from gpu_regime.core.regime.records import LatencyCause, Regime
from gpu_regime.fleet.history.records import DECIMALS
from gpu_regime.fleet.report.records import FleetReport, WorkloadRow
from gpu_regime.fleet.report.table_columns import CSV_COLUMNS
from gpu_regime.terminal.printable import printable

# Keys that the pages use, and the JSON does not have.
_NOT_IN_JSON = {"assessments", "burst_margin_ratio", "used_ratio", "replicas_needed", "by_hour"}
# The last four are the full-width forms, which spreadsheets in East Asian locales also act on.
_FORMULA_SIGNS = "=+-@\uff1d\uff0b\uff0d\uff20"


def json_pieces(report: FleetReport) -> Iterator[str]:
    """A workload at a time, since the periods of a large fleet make tens of megabytes."""
    head, tail = _json(replace(report, workloads=())).split('\n  "workloads": []', 1)
    yield f'{head}\n  "workloads": ['
    for number, row in enumerate(report.workloads):
        text = _json(replace(row, assessments=()))
        yield ("," * bool(number) + f"\n{text}").replace("\n", "\n    ")
    yield f"\n  ]{tail}\n"


def _json(record: Struct) -> str:
    fields = _rounded(msgspec.to_builtins(record, enc_hook=_builtin))
    return msgspec.json.format(json.dumps(fields), indent=2)


def _builtin(value: Any) -> object:
    return [*value] if isinstance(value, Iterable) else float(value)


def as_csv(report: FleetReport) -> str:
    """A row for each workload, and a last one for the unallocated hours."""
    unallocated: dict[str, Any] = {
        "workload": "(unallocated)",
        "gpu_hours": report.unallocated_gpu_hours,
        "cost": report.unallocated_cost,
    }
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(CSV_COLUMNS)
    for row in (*map(_fields, report.workloads), unallocated):
        row["partial"] = str(report.partial).lower()
        writer.writerow(_cell(row.get(name)) for name in CSV_COLUMNS)
    return text.getvalue()


def _fields(row: WorkloadRow) -> dict[str, Any]:
    rest = None if row.gpu_hours is None else 0.0
    return {
        **(asdict(row.capacity) if row.capacity else {}),
        **asdict(row),
        **{f"{regime}_hours": row.hours[regime] for regime in Regime},
        **{f"latency_{each}_hours": row.latency_hours.get(each, rest) for each in LatencyCause},
    }


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.{DECIMALS}f}".rstrip("0").removesuffix(".")
    text = printable(", ".join(value) if isinstance(value, tuple) else str(value))
    # Where the list separator is a semicolon, a spreadsheet starts a new cell after each one.
    return ";".join(
        f"'{part}" if part.lstrip(' "').startswith(tuple(_FORMULA_SIGNS)) else part
        for part in text.split(";")
    )


def _rounded(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, DECIMALS)
    if isinstance(value, dict):
        kept = (item for item in value.items() if item[0] not in _NOT_IN_JSON)
        return {key: each if key == "periods" else _rounded(each) for key, each in kept}
    return [_rounded(each) for each in value] if isinstance(value, list | tuple) else value

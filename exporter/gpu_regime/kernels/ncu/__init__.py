"""Reads Nsight Compute exports: the details and raw pages, as CSV or as plain text."""

from collections.abc import Iterable, Iterator
from itertools import chain

from gpu_regime.files.logs.lines import cleaned, join_quoted_lines
from gpu_regime.files.logs.rows import LogPass
from gpu_regime.kernels.ncu import csv_export, text_export
from gpu_regime.kernels.verdict import Launch

_NO_EXPORT = (
    'not an Nsight Compute export: no kernel heading and no "Kernel Name" column. '
    "Make one with: ncu --import REPORT.ncu-rep --csv --page raw > kernels.csv"
)
_LONGEST_QUOTE_CHARACTERS = 200


def read_export(texts: Iterable[str], reading: LogPass) -> Iterator[Launch]:
    """Each profiled launch, streamed. Whatever the program itself printed is passed over."""
    # Text picks up hard spaces on its way through a web page.
    plain = cleaned((text.replace("\xa0", " ") for text in texts), reading)
    lines = text_export.join_wrapped_headings(join_quoted_lines(plain))
    said = None
    for number, line in lines:
        if line.startswith(("==ERROR==", "==WARNING==")):
            said = said or line.strip()[:_LONGEST_QUOTE_CHARACTERS]
        if (is_csv := csv_export.header_in(line)) or text_export.HEADING_END.search(line):
            read = csv_export.read if is_csv else text_export.read
            return (each.parsed(reading) for each in read(chain([(number, line)], lines), reading))
    raise reading.error(None, f"no kernel was profiled. ncu said: {said}" if said else _NO_EXPORT)

"""Reads Nsight Compute exports: the details and raw pages, as CSV or as plain text."""

import re
from collections.abc import Callable, Iterator
from itertools import chain

from gpu_regime.core.errors import InputError
from gpu_regime.kernels.ncu import csv_export, text_export
from gpu_regime.kernels.ranking import Launch
from gpu_regime.system.csv_quoting import join_quoted_lines
from gpu_regime.system.textfiles import Progress, display_name, read_lines

_REPORT_MAGIC = "NVR\0"
_EXPORT_COMMAND = "ncu --import REPORT.ncu-rep --csv --page raw > kernels.csv"
_LONGEST_QUOTE_CHARACTERS = 200
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[mK]")


def read_export(
    path: str, warn: Callable[[str], None], progress: Progress | None = None
) -> Iterator[Launch]:
    """Each profiled launch, streamed. Whatever the program itself printed is passed over."""
    name = display_name(path)
    # Text picks up colours on its way through a terminal, and hard spaces through a web page.
    plain = (_COLOUR.sub("", line).replace("\xa0", " ") for line in read_lines(path, progress))
    lines = text_export.join_wrapped_headings(join_quoted_lines(enumerate(plain, start=1)))
    complaint = None
    for number, line in lines:
        if number == 1 and line.startswith(_REPORT_MAGIC):
            raise InputError(f"{name}: this is a binary report. Export it with: {_EXPORT_COMMAND}")
        if line.startswith(("==ERROR==", "==WARNING==")):
            complaint = complaint or line.strip()[:_LONGEST_QUOTE_CHARACTERS]
        if (is_csv := csv_export.header_in(line)) or text_export.HEADING_END.search(line):
            read = csv_export.read if is_csv else text_export.read
            try:
                yield from (each.parsed() for each in read(chain([(number, line)], lines), warn))
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            return
    if complaint:
        raise InputError(f"{name}: no kernel was profiled. ncu said: {complaint}")
    raise InputError(
        f"{name}: not an Nsight Compute export: no kernel heading and no "
        f'"Kernel Name" column. Make one with: {_EXPORT_COMMAND}'
    )

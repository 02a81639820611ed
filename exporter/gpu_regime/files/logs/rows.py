"""What every form of log becomes: rows of figures, each of one GPU at one time."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct

from gpu_regime.collectors.dcgm.series import DcgmOwner
from gpu_regime.core.errors import InputError

# A log of a whole cluster should be split by node first.
MOST_GPUS = 1024
# As in a DGX-2. Used only to make sense of logs that do not plainly name their GPUs.
MOST_GPUS_A_NODE = 16
# Units, the sampling interval and the order of rows are settled on this many rows.
LOOKAHEAD_ROWS = 2000

GOOD_COMMAND = (
    "nvidia-smi --query-gpu=timestamp,index,name,utilization.gpu,utilization.memory,power.draw,"
    "power.limit --format=csv -l 1"
)
NO_TIME = "this row has no time, though those before it have"

_LONGEST_QUOTE = 60


class Entity(NamedTuple):
    """A GPU or a MIG instance, as far as the log names it."""

    number: int | None = None  # its index
    uuid: str | None = None
    host: str | None = None
    label: str | None = None  # any other identity, such as a PCI address
    name: str | None = None
    instance: int | None = None
    from_gpm: bool = False  # its counters come from NVML's GPM, and not from DCGM
    profile: str | None = None  # of a MIG instance, as in 3g.40gb

    @property
    def is_named(self) -> bool:
        """Whether the log tells it from the other GPUs of its host."""
        return self.number is not None or bool(self.uuid or self.label)


Owners: TypeAlias = tuple[DcgmOwner, ...]


class Row(Struct, gc=False):
    """One GPU at one time. Where the log gives no time or no GPU, pacing.py fills it in."""

    line: int
    time: float | None
    entity: Entity
    # A reader gives them by their Figure. From signal_values.py on they are by the signal's name.
    numbers: dict[Any, float | None]
    owners: Owners = ()


class CellError(ValueError):
    """A cell cannot be read. The text is the cause, without the file and line."""


class LogPass:
    """One pass over one file: where its errors point, and what the user should be told."""

    def __init__(self, name: str, log: "LogPass | None" = None) -> None:
        """A file that is one of a log's several shares that `log`'s notes."""
        self.name = name
        self._notes: dict[str, tuple[str, int]] = log._notes if log else {}

    def error(self, line: int | None, cause: str) -> InputError:
        return InputError(f"{self.name}: line {line}: {cause}" if line else f"{self.name}: {cause}")

    def limit_gpus(self, count: float, line: int) -> None:
        if count > MOST_GPUS:
            raise self.error(line, f"over the limit of {MOST_GPUS} GPUs; split the log")

    def note(self, kind: str, text: str) -> None:
        """Only the first note of a kind is kept; the others are counted."""
        first, count = self._notes.get(kind, (text, 0))
        self._notes[kind] = (first, count + 1)

    def note_once(self, text: str) -> None:
        self._notes[text] = (text, 1)

    def notes(self) -> list[str]:
        return [
            text if count == 1 else f"{text} (and {count - 1:,} more like it)"
            for text, count in self._notes.values()
        ]


def peeked(rows: Iterator[Row]) -> tuple[list[Row], Iterator[Row]]:
    """The first rows, and all of the rows again."""
    first = list(islice(rows, LOOKAHEAD_ROWS))
    return first, chain(iter(first), rows)  # An iterator lets go of its list at the end.


def quoted(text: str) -> str:
    text = "".join(each if each.isprintable() else " " for each in text.strip()[:200])
    return f'"{text[:_LONGEST_QUOTE]}..."' if len(text) > _LONGEST_QUOTE else f'"{text}"'

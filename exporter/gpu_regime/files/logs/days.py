"""Which days a date could mean, counted from 1970."""

import re
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache
from itertools import pairwise

from dateutil import parser

# With no year, as syslog and `ts` write a date, the day after 28 February may be either.
YEAR_DAYS = {"leap year": 366, "common year": 365}
# A spreadsheet counts days from 1899-12-30. These are the years 2009 to 2064.
SERIAL_DAYS = range(40000, 60000)
SERIAL_UNIX_DAY = 25569
UNIX_DAY = date(1970, 1, 1).toordinal()

_WORDS = parser.parserinfo()


@lru_cache(64)
def days_of(text: str) -> dict[str, int]:
    """By each way in which the text can be read."""
    is_in_words = any(_WORDS.month(word[:3]) for word in re.findall(r"[a-z]+", text))
    dates = _in_words(text) if is_in_words else _in_numbers(text)
    return {way: each.toordinal() - UNIX_DAY for way, each in dates.items()}


def likeliest_days(text: str, others: list[str]) -> list[int]:
    """Read in the ways that fit the log's other dates, and best take it on a day at a time."""
    days, others_days = days_of(text), list(filter(None, map(days_of, others)))
    ways = [way for way in days if all(way in each for each in others_days)]
    daily = [
        way for way in ways if all(abs(b[way] - a[way]) <= 1 for a, b in pairwise(others_days))
    ]
    return sorted({days[way] for way in daily or ways or days})


def is_calendar_word(word: str) -> bool:
    return _WORDS.month(word[:3]) is not None or _WORDS.weekday(word[:3]) is not None


def _in_words(text: str) -> dict[str, date]:
    # Most languages share the first three letters of most months.
    text = re.sub(r"(?<=[a-z]{3})[a-z]+", "", text)
    dates: dict[str, date] = {}
    with suppress(ValueError, ArithmeticError):
        # What the text lacks comes from the default, and so differs between the two.
        one, other = (
            parser.parse(text, default=datetime(year, 1, day), fuzzy=True, ignoretz=True)  # noqa: DTZ001
            for year, day in ((2000, 1), (2004, 2))
        )
        if one == other:
            return {"words": one}
        if one.day == other.day:
            dates["leap year"] = one
            dates["common year"] = one.replace(year=2001)
    return dates


def _in_numbers(text: str) -> dict[str, date]:
    parts = re.findall(r"[0-9]+", text)
    if len(parts) == 1 and int(parts[0]) in SERIAL_DAYS:
        return {"serial": date.fromordinal(int(parts[0]) - SERIAL_UNIX_DAY + UNIX_DAY)}
    if len(parts) == 1 and len(parts[0]) == len("YYYYMMDD"):
        parts = [parts[0][:4], parts[0][4:6], parts[0][6:]]
    dates = {}
    for order in ("mdy", "dmy", "ymd") if len(parts) == len("ymd") else ():
        year, month, day = (int(parts[order.index(letter)]) for letter in "ymd")
        with suppress(ValueError, OverflowError):
            dates[order] = date(year + 2000 if year < 100 else year, month, day)
    # Where dates are written with points, the day comes before the month.
    return {"dmy": dates["dmy"]} if "dmy" in dates and text.count(".") == 2 else dates

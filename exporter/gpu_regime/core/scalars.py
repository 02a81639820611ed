"""Values that people write with a unit. The config reader calls each type's `parse`."""

import contextlib
import math
import re
from datetime import UTC, datetime
from typing import Self
from urllib.parse import urlsplit

from msgspec import Struct

_UNIT_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_DURATION_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(ms|s|m|h|d)", re.ASCII)
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern} ?){{1,5}}", re.ASCII)
_LISTEN = re.compile(
    r"(?:\[[\w:.%]{2,63}\]|(?:[\w-]{1,63}(?:\.[\w-]{1,63})*)?):(\d{1,5})", re.ASCII
)
_HOST = re.compile(r"[\w:%-]{1,63}(?:\.[\w%-]{1,63})*\.?")
_CREDENTIALS = re.compile(r"(?:\w+://)?[^/]*@")
_LAST_PORT = 65535


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A mapping in the config file. Raise ValueError in `__post_init__` to refuse one."""


class Duration(float):
    """Seconds, written as `500ms`, `10s` or `1h30m`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        if not isinstance(value, str) or not _DURATION.fullmatch(value.strip()):
            raise ValueError(f"{value!r} is not a duration: give a unit, as in 500ms, 10s or 1h30m")
        parts = _DURATION_PART.findall(value)
        return cls(sum(float(count) * _UNIT_SECONDS[unit] for count, unit in parts))


class Timestamp(float):
    """Seconds since the epoch, written as in ISO 8601. As in YAML, a time with no zone is UTC."""

    @classmethod
    def parse(cls, value: object) -> Self:
        with contextlib.suppress(ValueError):
            time = datetime.fromisoformat(str(value).strip().upper().removesuffix(" UTC"))
            return cls(time.replace(tzinfo=time.tzinfo or UTC).timestamp())
        raise ValueError(f"{value!r} is not a time such as 2026-03-01T14:00:00Z or 2026-03-01")


class Ratio(float):
    """A share from 0 to 1, written as `70%` or `0.7`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        text = str(value).strip()
        try:
            number = float(text.removesuffix("%"))
        except ValueError:
            number = math.nan
        ratio = number / 100 if text.endswith("%") else number
        if 0 <= ratio <= 1:
            return cls(ratio)
        if 1 < number <= 100:
            raise ValueError(f"{text} is ambiguous: write {number:g}% or {number / 100:g}")
        raise ValueError(f"{value!r} is not a share from 0% to 100%: write it as 70% or 0.7")


class HttpUrl(str):
    """An http or https address with no password in it, so that it is safe to log."""

    __slots__ = ()

    @classmethod
    def parse(cls, value: object) -> Self:
        text = value if isinstance(value, str) else ""
        if _CREDENTIALS.match(text):
            raise ValueError("a URL must not hold credentials: use bearer_token_file")
        if text.isprintable() and " " not in text:
            with contextlib.suppress(ValueError):
                parts = urlsplit(text)
                has_host = _HOST.fullmatch(parts.hostname or "")
                if parts.scheme in ("http", "https") and has_host and parts.port != 0:
                    return cls(text)
        raise ValueError(f"{value!r} is not a URL such as http://127.0.0.1:8000/metrics")


class ListenAddress(str):
    """`HOST:PORT`, `[::1]:PORT`, or `:PORT` for every IPv4 and IPv6 address."""

    __slots__ = ()

    @classmethod
    def parse(cls, value: object) -> Self:
        match = _LISTEN.fullmatch(value) if isinstance(value, str) else None
        if match is None or int(match[1]) > _LAST_PORT:
            raise ValueError(
                f'{value!r} is not an address such as ":10940", "127.0.0.1:10940" or "[::1]:10940"'
            )
        return cls(value)

    @property
    def host(self) -> str:
        return self.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.rpartition(":")[2])

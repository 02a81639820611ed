"""The options of every command that reads history: the server, its login, and the time range."""

import functools
import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

from gpu_regime.core.engines import ClientTls
from gpu_regime.core.errors import InputError
from gpu_regime.core.scalars import Duration
from gpu_regime.fleet.prometheus.target import Server, TimeRange, server_at
from gpu_regime.system.textfiles import read_text

_WEEKS = re.compile(r"(\d{1,4})w", re.ASCII)
_UNIX_TIME = re.compile(r"\d{9,10}(\.\d+)?|\d{13}", re.ASCII)
_LONGEST_PASSWORD = 65536
_SERVER_OPTIONS = {
    "--prometheus": ("URL", "Any server with Prometheus's API, with its path prefix if any."),
    "--selector": ("MATCHERS", "Labels that every series must have, as in 'cluster=\"prod\"'."),
    "--bearer-token-file": ("FILE", "Log in with the token in this file."),
    "--username": ("NAME", "Log in with basic auth."),
    "--password-file": ("FILE", "The password for --username."),
    "--header": ("'NAME: VALUE'", "Send this header, such as a tenant's. May be repeated."),
    "--ca-file": ("FILE", "Trust the certificate authority in this PEM file."),
    "--cert-file": ("FILE", "Present this client certificate."),
    "--key-file": ("FILE", "The key for --cert-file."),
    "--timeout": ("DURATION", "The longest wait for one query.  [default: 60s]"),
}


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --prometheus and its companions. The command gets `server`, a Server or None."""

    @functools.wraps(command)
    def with_server(**options: Any) -> None:
        given = {flag: options.pop(flag[2:].replace("-", "_")) for flag in _SERVER_OPTIONS}
        command(server=_server(given), **options)

    for flag, (metavar, text) in reversed(_SERVER_OPTIONS.items()):
        click.option(flag, metavar=metavar, help=text, multiple=flag == "--header")(with_server)
    return with_server


def range_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --since and --until, as text for `time_range`."""
    since = "How far back from --until to look, or the time to start at.  [default: 7d]"
    until = "When to end: 2026-03-14, 2026-03-14T09:00Z, Unix time, or 2d for ago.  [default: now]"
    command = click.option("--until", metavar="TIME", help=until)(command)
    return click.option("--since", metavar="DURATION", help=since)(command)


def time_range(since: str | None, until: str | None, now: float | None = None) -> TimeRange:
    """Raises InputError."""
    now = time.time() if now is None else now
    end = _moment("--until", until or "now", now)
    start = _moment("--since", since or "7d", end)
    if start >= end:
        raise InputError(f"--since {since} is not before the end of the range: try --since 7d")
    return TimeRange(max(start, 0.0), end)


def _moment(flag: str, text: str, back_from: float) -> float:
    text = text.strip()
    if text == "now":
        return back_from
    if _UNIX_TIME.fullmatch(text):
        return float(text) / (1000 if text.isdecimal() and len(text) == 13 else 1)
    try:
        ago = text.removeprefix("now").removeprefix("-").lower()
        return back_from - Duration.parse(_WEEKS.sub(lambda weeks: f"{int(weeks[1]) * 7}d", ago))
    except ValueError:
        pass
    try:
        return datetime.fromisoformat(text).timestamp()  # local time, unless it names a zone
    except (ValueError, OverflowError, OSError):
        raise InputError(
            f"{flag}: {text!r} is neither a duration such as 14d or 6h, "
            "nor a time such as 2026-03-14T09:00Z"
        ) from None


def _server(given: dict[str, Any]) -> Server | None:
    if given["--prometheus"] is None:
        if stray := [flag for flag, value in given.items() if value]:
            raise click.UsageError(f"{stray[0]} needs --prometheus")
        return None
    for flag, needed in (
        ("--username", "--password-file"),
        ("--password-file", "--username"),
        ("--key-file", "--cert-file"),
    ):
        if given[flag] and not given[needed]:
            raise click.UsageError(f"{flag} needs {needed}")
    login = None
    if given["--username"]:
        login = (given["--username"], _password(given["--password-file"]))
    return server_at(
        given["--prometheus"],
        login=login,
        headers=given["--header"],
        bearer_token_file=given["--bearer-token-file"],
        tls=ClientTls(given["--ca-file"], given["--cert-file"], given["--key-file"]),
        selector=given["--selector"] or "",
        timeout_seconds=duration_of("--timeout", given["--timeout"], least="1ms") or 60,
    )


def duration_of(flag: str, text: str | None, least: str) -> Duration | None:
    try:
        seconds = None if text is None else Duration.parse(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
    if seconds is not None and seconds < Duration.parse(least):
        raise InputError(f"{flag} must be at least {least}")
    return seconds


def _password(path: str) -> str:
    """The path is not quoted, in case someone gave the password itself."""
    try:
        return read_text(path, _LONGEST_PASSWORD).rstrip("\r\n")
    except InputError as error:
        raise InputError(str(error).replace(path, "--password-file", 1)) from None

"""Errors that a person can fix. The command line prints them without a traceback and exits 2."""

from collections.abc import Iterable


class InputError(Exception):
    """Bad usage, config or input. The message names the thing, the value and the way out."""


class SettingError(InputError):
    """A setting that has the right shape and cannot be used, such as an unknown time zone."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(f"{key}: {cause}")
        self.key = key  # as in perturbation.maintenance_windows[0].timezone
        self.cause = cause


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A hint to append to a message, or nothing when no known word is near."""
    import difflib  # only now, to keep it out of the daemon's memory

    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f' (did you mean "{by_folded[nearest[0]]}"?)' if nearest else ""

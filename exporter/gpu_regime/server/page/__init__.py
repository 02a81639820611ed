"""The status page's files. They are read for each request, so an unvisited daemon holds none."""

from pathlib import Path

from gpu_regime.core.palette import REGIME_COLOURS

_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_FOLDER = Path(__file__).parent
_FILES = {
    "/" if file.suffix == ".html" else f"/page/{file.name}": file
    for file in _FOLDER.iterdir()
    if file.suffix in _TYPES
}
_PALETTE = "/page/palette.css"

PATHS = frozenset({*_FILES, _PALETTE})
HEADERS = {
    # Trusted types make the browser itself refuse any string that a script would turn into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
}


def read(path: str) -> tuple[bytes, str]:
    """The body and content type of one of PATHS."""
    if path == _PALETTE:
        rules = (f".{name} {{ --regime: {colour}; }}\n" for name, colour in REGIME_COLOURS.items())
        return "".join(rules).encode(), _TYPES[".css"]
    file = _FILES[path]
    return file.read_bytes(), _TYPES[file.suffix]

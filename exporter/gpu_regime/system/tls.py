"""TLS for every HTTP client: of engines, the API server, Prometheus and the daemon itself."""

import functools
import ssl
from pathlib import Path

from gpu_regime.core.engines import ClientTls
from gpu_regime.core.errors import InputError
from gpu_regime.system.textfiles import file_version

_CONTEXTS_KEPT = 16


def client_context(tls: ClientTls, only_certificate: str | None = None) -> ssl.SSLContext:
    """A shared context, built again when one of its files is rotated. Raises InputError.

    With `only_certificate`, it trusts the first certificate in that file, under any name.
    The error's text has the files' paths after its first ": ".
    """
    files = tuple(filter(None, (only_certificate or tls.ca_file, tls.cert_file, tls.key_file)))
    try:
        refuse_devices(*files)
        return _context(tls, only_certificate, tuple(map(file_version, files)))
    except (ssl.SSLError, ValueError):
        cause = "not a usable certificate or key in PEM format"
    except OSError as error:
        cause = str(error.strerror)
    raise InputError(f"cannot load the TLS files: {', '.join(files)}: {cause}")


def refuse_devices(*paths: str | None) -> None:
    """OpenSSL would read /dev/zero for ever. Raises OSError."""
    if any(path and Path(path).is_char_device() for path in paths):
        raise OSError(None, "a device, and not a file")


@functools.lru_cache(_CONTEXTS_KEPT)
def _context(tls: ClientTls, only_certificate: str | None, _versions: object) -> ssl.SSLContext:
    if only_certificate:
        leaf, end, _ = Path(only_certificate).read_text().partition(ssl.PEM_FOOTER)
        context = ssl.create_default_context(cadata=leaf[leaf.index(ssl.PEM_HEADER) :] + end)
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    else:
        context = ssl.create_default_context(cafile=tls.ca_file)
    # Python 3.13 turns this on, and older clusters' CAs lack the extensions that it asks for.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if tls.cert_file:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    return context

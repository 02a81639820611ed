"""Finds the daemon, and asks it for its document.

This uses the standard library's client: under `kubectl exec`, aiohttp's 12 MB would count against
the daemon's own memory limit.
"""

import http.client
import os
import ssl
from contextlib import closing
from urllib.parse import urlsplit

import msgspec

from gpu_regime.core.engines import ClientTls
from gpu_regime.core.errors import InputError
from gpu_regime.core.scalars import HttpUrl, ListenAddress
from gpu_regime.core.settings import WebSettings
from gpu_regime.server.config.config_file import read_config
from gpu_regime.system.tls import client_context

_API = "/api/v1/gpus"
_TIMEOUT_SECONDS = 5.0
# 56 MIG instances whose label changed every second for ten minutes would come to 3 MiB.
_LARGEST_MIB = 16
_EVERY_ADDRESS = ("", "0.0.0.0", "::")
_CLIENT_HINT = (
    "the daemon wants a client certificate that web.tls.client_ca_file has signed for client "
    "authentication: give one with --cert-file and --key-file"
)


class Daemon(msgspec.Struct, frozen=True):
    url: str  # of the document
    tls: ClientTls = ClientTls()
    own_certificate_file: str | None = None  # trust this one certificate, under any name


def at_url(url: str, tls: ClientTls) -> Daemon:
    """Takes the page's address, that of /metrics or the API, or a bare HOST:PORT."""
    try:
        parts = urlsplit(HttpUrl.parse(url if "://" in url else f"http://{url}"))
    except ValueError:
        shown = "it holds credentials, and so" if "@" in url else repr(url)
        raise InputError(f"--url: {shown} is not a URL such as http://127.0.0.1:10940") from None
    prefix = parts.path.rstrip("/").removesuffix(_API).removesuffix("/metrics")
    return Daemon(f"{parts.scheme}://{parts.netloc}{prefix}{_API}", tls)


def web_settings(config_path: str | None) -> WebSettings:
    """Where `serve` would listen, given the same config and environment."""
    web = read_config(config_path or None).settings.web
    if not (listen := os.environ.get("GPU_REGIME_LISTEN")):
        return web
    try:
        return msgspec.structs.replace(web, listen=ListenAddress.parse(listen))
    except ValueError as error:
        raise InputError(f"GPU_REGIME_LISTEN: {error}") from None


def on_this_node(web: WebSettings, tls: ClientTls) -> Daemon:
    """The daemon that these settings would start.

    Its certificate seldom names the loopback address, but it is there on disk to compare with.
    Where it asks for a client certificate, its own is the only one that its pod has.
    """
    host = "127.0.0.1" if web.listen.host in _EVERY_ADDRESS else web.listen.rpartition(":")[0]
    url = f"{'https' if web.tls else 'http'}://{host}:{web.listen.port}{_API}"
    if web.tls is None:
        return Daemon(url, tls)
    if web.tls.client_ca_file and not tls.cert_file:
        tls = ClientTls(tls.ca_file, web.tls.cert_file, web.tls.key_file)
    return Daemon(url, tls, None if tls.ca_file else web.tls.cert_file)


def ask(daemon: Daemon) -> bytes:
    """The document. Raises InputError."""
    parts = urlsplit(daemon.url)
    try:
        link = http.client.HTTPConnection(parts.netloc, timeout=_TIMEOUT_SECONDS)
        if parts.scheme == "https":
            context = client_context(daemon.tls, daemon.own_certificate_file)
            link = http.client.HTTPSConnection(parts.netloc, timeout=link.timeout, context=context)
        with closing(link):
            link.request("GET", parts.path)
            reply = link.getresponse()
            body = reply.read((_LARGEST_MIB << 20) + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"no answer from {daemon.url}: {_cause(error, daemon)}") from None
    if reply.status != http.HTTPStatus.OK:
        wants = reply.status == http.HTTPStatus.FORBIDDEN and parts.scheme == "https"
        hint = _CLIENT_HINT if wants else "is this gpu-regime's address?"
        raise InputError(f"{daemon.url} answered HTTP {reply.status}; {hint}")
    if len(body) > _LARGEST_MIB << 20:
        raise InputError(f"{daemon.url}: the answer is over the limit of {_LARGEST_MIB} MiB")
    return body


def _cause(error: Exception, daemon: Daemon) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        hint = "name its CA with --ca-file"
        if daemon.own_certificate_file:
            hint = f"it should be the one in {daemon.own_certificate_file}"
        return f"its certificate is not trusted ({error.verify_message}); {hint}"
    if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
        return "it does not speak TLS; try http://"
    if isinstance(error, (ssl.SSLError, ConnectionResetError, BrokenPipeError)):
        if daemon.url.startswith("http://"):
            return "it closed the connection; if it uses TLS, try https://"
        return f"it ended the TLS session; likely {_CLIENT_HINT}"
    if isinstance(error, TimeoutError):
        return f"nothing came within {_TIMEOUT_SECONDS:g} s"
    if isinstance(error, OSError):
        return (
            f"{error.strerror or error}. Start `gpu-regime serve` (with --demo to try it "
            "without a GPU), or say where it listens with --url or --config"
        )
    return f"broken HTTP exchange ({type(error).__name__})"

"""The server's certificate, picked up again whenever its files are rotated."""

import functools
import ssl
from collections.abc import Awaitable, Callable

from gpu_regime.core.errors import SettingError
from gpu_regime.core.settings import ServerTls
from gpu_regime.system.blocking import in_thread
from gpu_regime.system.faults import FaultLog
from gpu_regime.system.textfiles import file_version
from gpu_regime.system.tls import refuse_devices

_START_SECONDS = 10.0
# How long a handshake waits for a look at the files, before it uses what was loaded before.
_LOOK_SECONDS = 0.25


async def follow_certificate(tls: ServerTls) -> Callable[[], Awaitable[ssl.SSLContext]]:
    """A call that gives the context of the newest files that load. Raises SettingError."""
    try:
        context = await in_thread(_START_SECONDS, _current, tls)
    except TimeoutError:
        raise SettingError("web.tls", "reading the certificate's files does not return") from None
    faults = FaultLog("certificate reload")

    async def newest() -> ssl.SSLContext:
        nonlocal context
        try:
            context = await in_thread(_LOOK_SECONDS, _current, tls)
            faults.report(tls.cert_file, None)
        except SettingError as error:
            faults.report(tls.cert_file, error.cause)
        except TimeoutError:
            pass  # A busy machine can cause it too, so it is not logged.
        return context

    return newest


def _current(tls: ServerTls) -> ssl.SSLContext:
    return _load(tls, *map(file_version, (tls.cert_file, tls.key_file, tls.client_ca_file)))


@functools.lru_cache(1)
def _load(tls: ServerTls, *_versions: object) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # A resumed session would skip the check against a rotated client CA.
    context.options |= ssl.OP_NO_TICKET
    context.options |= ssl.OP_NO_RENEGOTIATION  # each would cost us a handshake
    context.num_tickets = 0
    try:
        refuse_devices(tls.cert_file, tls.key_file)
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        cause = f"cannot load {tls.cert_file} with the key {tls.key_file}: {error.strerror}"
        raise SettingError("web.tls", cause) from None
    if tls.client_ca_file:
        # Optional, because the kubelet's probes have no certificate. The routes ask for one.
        context.verify_mode = ssl.CERT_OPTIONAL
        try:
            refuse_devices(tls.client_ca_file)
            context.load_verify_locations(tls.client_ca_file)
        except OSError as error:
            cause = f"cannot load {tls.client_ca_file}: {error.strerror}"
            raise SettingError("web.tls.client_ca_file", cause) from None
    return context

"""The server's certificate, picked up again whenever its files are rotated."""

import contextlib
import ssl

from gpu_regime.core.errors import SettingError
from gpu_regime.core.settings import ServerTls
from gpu_regime.system.blocking import in_thread
from gpu_regime.system.faults import FaultLog
from gpu_regime.system.textfiles import file_version
from gpu_regime.system.tls import refuse_devices

_START_SECONDS = 10.0
# How long a handshake waits for a look at the files, before it uses what was loaded before.
_LOOK_SECONDS = 0.25
_BLOCKED = "reading the certificate's files does not return"


class Certificates:
    def __init__(self, tls: ServerTls) -> None:
        """Reads the files. Raises SettingError."""
        self._tls = tls
        self._version = self._files_version()
        self._context = _load(tls)
        self._fault: str | None = None
        self._faults = FaultLog("certificate reload")

    @classmethod
    async def load(cls, tls: ServerTls) -> "Certificates":
        """Raises SettingError."""
        try:
            return await in_thread(_START_SECONDS, cls, tls)
        except TimeoutError:
            raise SettingError("web.tls", _BLOCKED) from None

    async def newest(self) -> ssl.SSLContext:
        """The context of the newest files that load."""
        # A busy machine can cause a timeout too, so it is not logged.
        with contextlib.suppress(TimeoutError):
            await in_thread(_LOOK_SECONDS, self._reload)
        self._faults.report(self._tls.cert_file, self._fault)
        return self._context

    def _reload(self) -> None:
        before, self._version = self._version, self._files_version()
        if self._version != before:
            try:
                self._context, self._fault = _load(self._tls), None
            except SettingError as error:
                self._fault = error.cause

    def _files_version(self) -> list[tuple[int, ...] | None]:
        tls = self._tls
        return [file_version(each) for each in (tls.cert_file, tls.key_file, tls.client_ca_file)]


def _load(tls: ServerTls) -> ssl.SSLContext:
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

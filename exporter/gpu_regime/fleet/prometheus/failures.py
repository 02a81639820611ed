"""What a failed request means: give up, try again, or ask for less."""

import re
from collections.abc import Callable
from urllib.parse import urljoin, urlsplit

import aiohttp

from gpu_regime.collectors.query_result import QueryError, ReplyError, parse_reply
from gpu_regime.core.errors import InputError
from gpu_regime.system.http import cause_of

# How Prometheus, Thanos, Mimir and VictoriaMetrics word their limits on one query.
_OVER_A_LIMIT = re.compile(
    r"too many|too large|too long|exceed|limit|more than|not enough memory|timed out|timeout",
    re.IGNORECASE,
)
_AMAZON = re.compile(r"amazonaws\.com|Missing Authentication Token|SigV4|'Credential' parameter")
_LOGINS = "--bearer-token-file, --username with --password-file, or --header"
_PREFIXES = (
    "Give the address up to /api/v1, with its path prefix: Mimir's is /prometheus, and a "
    "VictoriaMetrics cluster's is /select/0/prometheus."
)


class RefusedError(InputError):
    """No later request would do better: the address, the login or the selector is wrong."""


class UnansweredError(InputError):
    """This request failed, and another may not."""

    def __init__(self, cause: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after_seconds = retry_after_seconds


class TooLargeError(UnansweredError):
    """The server may answer for a shorter range."""


class TimedOutError(TooLargeError):
    """The query may have been too large, or the server busy."""


class UnreachableError(UnansweredError):
    """No connection could be made."""


def from_reply(
    response: aiohttp.ClientResponse, body: bytes, quoted: Callable[[str], str]
) -> InputError:
    """For any status but 200. `quoted` makes the server's own words fit to print."""
    status, said = response.status, _said(body)
    answer = f"HTTP {status}: {quoted(said)}" if said.strip() else f"HTTP {status}"
    if 300 <= status < 400:
        return _redirect(response, quoted)
    if status == 403 and (
        "x-amzn-RequestId" in response.headers or _AMAZON.search(f"{response.url.host} {said}")
    ):
        return RefusedError(
            f"refused the login ({answer}). Amazon's service needs requests signed with SigV4: "
            "run a signing proxy such as aws-sigv4-proxy, and give --prometheus its address."
        )
    if status in (401, 403, 407):
        tenant = " Mimir and Cortex need --header 'X-Scope-OrgID: TENANT'." * ("org id" in said)
        return RefusedError(f"refused the login ({answer}). Check {_LOGINS}.{tenant}")
    if status in (404, 405) or "unsupported path" in said:
        return RefusedError(f"has no Prometheus API there (HTTP {status}). {_PREFIXES}")
    if status in (408, 413, 504) or (status != 429 and _OVER_A_LIMIT.search(said)):
        kind = TimedOutError if status >= 500 or status == 408 else TooLargeError
        return kind(f"would not run so large a query ({answer}). A --selector would narrow it.")
    if status == 429 or status >= 500:
        after = response.headers.get("Retry-After", "")
        seconds = float(after) if after.isascii() and after.isdecimal() else 0.0
        return UnansweredError(f"is overloaded or failing ({answer})", seconds)
    return RefusedError(f"refused a query ({answer}). Check the address and --selector.")


def from_wrong_body(body: bytes) -> RefusedError:
    """For a 200 reply that is not the API's JSON."""
    if _is_html(body):
        return RefusedError(
            "answered with a web page, not with Prometheus's API. If that is a login page, give "
            f"{_LOGINS}, or reach the server through kubectl port-forward. {_PREFIXES}"
        )
    if body.lstrip().startswith((b"# HELP", b"# TYPE")):
        return RefusedError("is an exporter. Give the address of the Prometheus that scrapes it.")
    return RefusedError(f"did not answer with the JSON of Prometheus's API. {_PREFIXES}")


def from_exception(error: Exception, timeout_seconds: float) -> InputError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", "not trusted")
        return RefusedError(f"has a certificate that fails the check ({cause}). Give --ca-file.")
    if isinstance(error, aiohttp.ClientSSLError):
        return RefusedError(
            "failed the TLS handshake. Try http://, or give --cert-file if it wants a certificate."
        )
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return UnreachableError(
            f"cannot be reached ({cause_of(error)}). Check the address. For a server in a cluster: "
            "kubectl port-forward -n monitoring svc/prometheus-operated 9090"
        )
    if isinstance(error, TimeoutError):
        advice = "If the address is right, raise --timeout."
        return TooLargeError(f"gave no whole answer within {timeout_seconds:g} s. {advice}")
    return UnansweredError(
        f"broke off the exchange ({type(error).__name__}). Check the port, and http:// or https://"
    )


def _redirect(response: aiohttp.ClientResponse, quoted: Callable[[str], str]) -> RefusedError:
    """Following it could hand the login to another host. Its query may hold a secret too."""
    try:
        parts = urlsplit(urljoin(str(response.url), response.headers.get("Location", "")))
        place = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{quoted(parts.path)}"
    except ValueError:
        place = "another address"
    prefix, api, _ = place.partition("/api/v1/")
    if api:
        return RefusedError(f"redirects elsewhere. If you trust it, give --prometheus {prefix}")
    return RefusedError(f"redirects to {place}, which may be a login page. Give {_LOGINS}.")


def _is_html(body: bytes) -> bool:
    return body[:256].removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<")


def _said(body: bytes) -> str:
    """The server's own words."""
    try:
        parse_reply(body)
    except QueryError as error:
        return str(error)
    except ReplyError:
        pass
    return "" if _is_html(body) else body.decode(errors="replace")

"""Where a server is, how to log in to it, and which of its series to look at."""

import base64
import json
import re
from collections.abc import Iterable
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit, urlunsplit

from msgspec import Struct, structs

from gpu_regime.core.engines import ClientTls
from gpu_regime.core.errors import InputError
from gpu_regime.fleet.prometheus.labels import OWNER_LABELS

# What people copy along with the address, from a browser or from another tool's settings.
_COPIED_TAIL = re.compile(r"/(api/v1(/(query|query_range))?|graph|query|vmui(/.*)?)$")
_OWNER_LABEL = re.compile(r"^(?:exported_)?(?:pod_)?(namespace|pod|container)(?:_name)?(?=[=!])")
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*[:=]\s*([ -~]+)", re.ASCII)
_MATCHER = re.compile(
    r"""\s*([A-Za-z_]\w*)\s*(=~|!~|!=|=)\s*"""
    r"""("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[^\s,"'{}]+)\s*(?:,|$)""",
    re.ASCII,
)


class TimeRange(NamedTuple):
    start: float  # Unix time
    end: float


class Server(Struct, frozen=True):
    url: str  # up to /api/v1, with no credentials and no query, so that it is safe to print
    parameters: str  # the URL's query string, sent with each request
    headers: tuple[tuple[str, str], ...]
    bearer_token_file: str | None
    tls: ClientTls
    matchers: tuple[str, ...]  # added to every selector, as in cluster="prod"
    timeout_seconds: float
    secrets: tuple[str, ...]  # never to be printed, even if the server sends them back

    def __repr__(self) -> str:
        return f"Server({self.url!r})"

    def select(self, name: str, *matchers: str) -> str:
        """A PromQL selector for the metric, within the user's own selector."""
        inside = ",".join(filter(None, (*matchers, *self.matchers)))
        return f"{name}{{{inside}}}" if inside else name

    def for_any_owner(self) -> Self:
        """Without the part of the user's selector that picks pods, namespaces or jobs."""
        kept = (x for x in self.matchers if re.split("[=!]", x)[0] not in OWNER_LABELS)
        return structs.replace(self, matchers=tuple(kept))

    def with_owners_as(self, prefix: str) -> Self:
        """With the labels of an owner in the user's selector spelled with this prefix."""
        matchers = (_OWNER_LABEL.sub(rf"{prefix}\1", each) for each in self.matchers)
        return structs.replace(self, matchers=tuple(matchers))


def server_at(
    url: str,
    *,
    login: tuple[str, str] | None = None,
    headers: Iterable[str] = (),
    bearer_token_file: str | None = None,
    tls: ClientTls | None = None,
    selector: str = "",
    timeout_seconds: float = 60.0,
) -> Server:
    """From what a user typed. Raises InputError, which never quotes the URL or a header."""
    base, parameters, login_in_url = _split_url(url)
    login = login or login_in_url
    sent = [_header(each) for each in headers]
    if login:
        encoded = base64.b64encode(":".join(login).encode()).decode()
        sent.append(("Authorization", f"Basic {encoded}"))
    if sum(name.lower() == "authorization" for name, _ in sent) + bool(bearer_token_file) > 1:
        raise InputError(
            "give only one login: a bearer token, a user and password, or an Authorization header"
        )
    # A cookie header and a query each hold several values, and a server may repeat any one.
    fields = [*parameters.split("&"), *(x for _, value in sent for x in re.split("[;,&]", value))]
    values = [field.partition("=")[2].strip("=") or field for field in fields]
    secrets = [
        *(value.split()[-1].strip("\"'") for value in values if value.strip()),
        *(value.split()[-1] for _, value in sent),
        # A login with no password is a token in the user's place.
        *([login[1] or login[0]] if login else ()),
    ]
    return Server(
        base,
        parameters,
        tuple(sent),
        bearer_token_file,
        tls or ClientTls(),
        parse_selector(selector),
        timeout_seconds,
        tuple({*secrets, *map(unquote, secrets)}),
    )


def matcher(label: str, value: str) -> str:
    """A matcher for exactly this value, whatever characters it has."""
    return f"{label}={json.dumps(value, ensure_ascii=False)}"


def parse_selector(text: str) -> tuple[str, ...]:
    """Label matchers. Braces may be left out, and so may the quotes that a shell would eat."""
    inside = text.strip()
    if inside.startswith("{") and inside.endswith("}"):
        inside = inside[1:-1].strip()
    matchers = []
    position = 0
    while position < len(inside):
        found = _MATCHER.match(inside, position)
        if found is None:
            raise InputError(
                f"--selector: cannot read {inside[position:]!r}: "
                """write label matchers, as in 'cluster="prod",region=~"eu-.*"'"""
            )
        label, operator, value = found.groups()
        quoted = value if value[0] in "\"'" else json.dumps(value, ensure_ascii=False)
        matchers.append(f"{label}{operator}{quoted}")
        position = found.end()
    return tuple(matchers)


def _split_url(url: str) -> tuple[str, str, tuple[str, str] | None]:
    text = url.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    # An @ after the host is from a password with a / or a ? in it, which would be printed.
    if not usable or not text.isprintable() or " " in text or "@" in "".join(parts[2:]):
        raise InputError(
            "--prometheus needs an address such as http://localhost:9090 or "
            "https://mimir.example.com/prometheus"
        )
    path, copied = _COPIED_TAIL.subn("", parts.path.rstrip("/"))
    base = urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], path, "", ""))
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    return base, "" if copied else parts.query, login


def _header(text: str) -> tuple[str, str]:
    found = _HEADER.fullmatch(text.strip())
    if found is None:
        raise InputError(
            "--header needs a name and a value in ASCII, as in 'X-Scope-OrgID: team-a'"
        )
    return found[1], found[2]

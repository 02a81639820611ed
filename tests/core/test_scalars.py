import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.core.scalars import Duration, HttpUrl, ListenAddress, Ratio


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("500ms", 0.5),
        ("10s", 10),
        ("1.5 s", 1.5),
        ("1h30m", 5400),
        ("1h 30m", 5400),
        ("2d", 172800),
    ],
)
def test_a_duration_is_read_with_its_unit(text, seconds):
    assert Duration.parse(text) == seconds


@pytest.mark.parametrize("value", [10, "10", "-1s", "1w", "s", "1M", "nan s", True, None])
def test_a_duration_without_a_known_unit_is_refused(value):
    with pytest.raises(ValueError, match="give a unit"):
        Duration.parse(value)


@pytest.mark.parametrize("value", ["70%", "70 %", 0.7, "0.7"])
def test_a_ratio_may_be_a_percentage_or_a_fraction(value):
    assert Ratio.parse(value) == pytest.approx(0.7)


@pytest.mark.parametrize("value", [70, "70", 70.0])
def test_a_bare_70_is_never_guessed_at(value):
    with pytest.raises(ValueError, match=r"ambiguous: write 70% or 0\.7"):
        Ratio.parse(value)


@pytest.mark.parametrize("value", ["101%", -0.1, "nan", "inf", True, [], "0,7", 700])
def test_what_is_no_share_is_refused(value):
    with pytest.raises(ValueError, match="not a share"):
        Ratio.parse(value)


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [(":10940", "", 10940), ("127.0.0.1:0", "127.0.0.1", 0), ("[::1]:80", "::1", 80)],
)
def test_an_address_has_a_host_and_a_port(text, host, port):
    address = ListenAddress.parse(text)
    assert (address.host, address.port) == (host, port)


@pytest.mark.parametrize("value", [10940, "10940", "::1:80", ":70000", "a b:1", "a..b:1"])
def test_a_malformed_address_is_refused(value):
    with pytest.raises(ValueError, match="not an address"):
        ListenAddress.parse(value)


@pytest.mark.parametrize(
    "value",
    ["127.0.0.1:8000", "file:///x", "http://", "http://h:99999", "http://[::1", "http://a\nb"],
)
def test_a_malformed_url_is_refused(value):
    with pytest.raises(ValueError, match="not a URL"):
        HttpUrl.parse(value)


@pytest.mark.parametrize("host", ["a..b", "a\\metrics", "${POD_IP}", "<host>", "a" * 64])
def test_a_url_whose_host_cannot_exist_is_refused(host):
    with pytest.raises(ValueError, match="not a URL"):
        HttpUrl.parse(f"http://{host}:8000/")


@pytest.mark.parametrize("host", ["my_vllm", "a.svc.", "[::ffff:10.0.0.1]", "[fe80::1%eth0]"])
def test_any_kind_of_host_is_taken(host):
    assert HttpUrl.parse(f"http://{host}:8000/") == f"http://{host}:8000/"


def test_a_password_in_a_url_is_refused_without_being_repeated():
    with pytest.raises(ValueError, match="credentials") as refusal:
        HttpUrl.parse("http://me:hunter2@127.0.0.1/")
    assert "hunter2" not in str(refusal.value)


@given(st.sampled_from([Duration, Ratio, HttpUrl, ListenAddress]), st.text(max_size=30))
def test_any_text_is_parsed_or_refused(kind, text):
    with contextlib.suppress(ValueError):
        assert isinstance(kind.parse(text), kind)

"""A program that follows the docs of any release works with every later one."""

from pathlib import Path

from tests.support.public_names import public_names

# Each release adds the names that its docs show. Taking one out needs an upgrade step in the
# changelog.
RELEASED = Path(__file__).with_name("released-names.txt")


def test_every_released_name_is_still_there():
    released = set(RELEASED.read_text().splitlines())
    assert {"command serve", "alert GpuDecodeDramLow", "route /metrics"} <= released
    assert sorted(released - public_names()) == []

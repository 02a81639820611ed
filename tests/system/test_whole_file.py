import os
import resource

import pytest

from gpu_regime.core.errors import InputError
from gpu_regime.system.whole_file import check_writable, write_whole


def test_a_link_is_followed_and_the_file_keeps_its_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    write_whole(str(link), "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "page"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(InputError, match="page: cannot write: File too large"):
            write_whole(str(path), "x" * (1 << 23))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_pipe_is_written_to():
    ours, theirs = os.pipe()
    with os.fdopen(ours) as reader:
        check_writable(f"/dev/fd/{theirs}")
        write_whole(f"/dev/fd/{theirs}", "text")
        os.close(theirs)
        assert reader.read() == "text"


@pytest.mark.parametrize(("name", "cause"), [("no/page", "no folder"), (".", "is a folder")])
def test_a_place_that_cannot_be_written_is_refused_beforehand(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        check_writable(str(tmp_path / name))

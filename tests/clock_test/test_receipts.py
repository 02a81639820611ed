from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.clock_test.driver import receipts as clock_receipts
from gpu_regime.clock_test.driver.receipts import Receipt


def test_the_end_of_a_lock_is_final(tmp_path):
    for receipt in (Receipt("locked", 1485), Receipt("restored"), Receipt("locked", 1485)):
        clock_receipts.append(tmp_path / "receipts", "journal", "GPU-0", receipt)
    assert clock_receipts.read(tmp_path / "receipts", "journal") == {"GPU-0": Receipt("restored")}


def test_no_link_is_written_through(tmp_path):
    (tmp_path / "receipts").symlink_to(tmp_path / "other")
    clock_receipts.append(tmp_path / "receipts", "journal", "GPU-0", Receipt("restored"))
    assert not (tmp_path / "other").exists()


@given(st.integers(0, 120), st.binary(max_size=4))
def test_no_damage_makes_a_lock_look_restored(tmp_path, at, junk):
    path = tmp_path / "receipts"
    path.unlink(missing_ok=True)
    clock_receipts.append(path, "journal", "GPU-0", Receipt("locked", 1485))
    data = path.read_bytes()
    path.write_bytes(data[:at] + junk + data[at + 2 :])
    assert {each.state for each in clock_receipts.read(path, "journal").values()} <= {"locked"}

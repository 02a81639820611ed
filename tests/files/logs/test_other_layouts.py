"""Hosts, titles and times as home-made loggers write them."""

import random
import time

import pytest

from gpu_regime.core.errors import InputError
from tests.files.logs.test_misreads import busy, read
from tests.support.log_forms import START, stamp


def table(header, row, count=12):
    return header + "\n" + "".join(f"{row(second)}\n" for second in range(count))


@pytest.mark.parametrize("fractions", [("", ""), (".1", ".4"), (".10", ".12", ".13", ".15")])
def test_hosts_that_share_a_gpu_number_and_agree_get_a_note(fractions):
    def rows(second):
        return "\n".join(f"{stamp(second)}{each},{gpu},97" for each in fractions for gpu in (0, 1))

    assert f"each round has {len(fractions)} rows" in read(table("time,gpu,gpu_util", rows))[1]


@pytest.mark.parametrize("seed", range(5))
def test_one_host_with_uneven_times_gets_no_note(seed):
    draw = random.Random(seed).random
    text = table("time,gpu,gpu_util", lambda second: f"{START + second + draw():.3f},0,97", 60)
    assert read(text)[1] == ""


@pytest.mark.parametrize(
    ("step", "offsets"),
    [(1, (0, 0)), (5, (0, 0)), (1, (0.1, 0.4)), (1, (0, 0.5)), (10, (0.1, 0.2, 3.3))],
)
def test_hosts_that_share_a_gpu_number_and_differ_are_never_averaged(step, offsets):
    def rows(at):
        return "\n".join(f"{START + at * step + o},0,{97 * (n > 0)}" for n, o in enumerate(offsets))

    text = table("time,gpu,gpu_util", rows)
    with pytest.raises(InputError, match=r"line 2: each round has \d different rows.* hostname"):
        read(text)
    assert read(text, sample_interval_seconds=1)[0]


def test_evenly_spaced_hosts_are_told_by_their_temperatures_and_otherwise_noted():
    with pytest.raises(InputError, match="temperature or power limit jumps"):
        read(table("gpu,gpu_util,temperature.gpu", lambda _: "0,97,71\n0,0,33"))
    text = table("gpu,gpu_util,temperature.gpu", lambda _: "0,97,61\n0,0,60")
    assert "if they come from several hosts" in read(text)[1]


@pytest.mark.parametrize(("interval", "jitter"), [(5, 0.003), (1, 0.9)])
def test_hosts_at_different_or_uneven_rates_are_refused_and_one_uneven_gpu_is_not(interval, jitter):
    chance = random.Random(1)
    rows = sorted(
        (second + 0.3 * is_busy + jitter * chance.random(), 97 * is_busy)
        for is_busy, step in ((0, 1), (1, interval))
        for second in range(0, 300, step)
    )
    header = "time,gpu,gpu_util\n"
    with pytest.raises(InputError, match="several hosts"):
        read(header + "".join(f"{at:.3f},0,{share}\n" for at, share in rows))
    assert read(header + "".join(f"{at:.3f},0,{97 * (at % 8 < 4)}\n" for at, _ in rows))[0]


@pytest.mark.parametrize("start", [2200, 6200])
def test_a_host_that_joins_after_the_first_rows_gets_a_note(start):
    alone = "".join(f"{at}.1,0,97\n" for at in range(start))
    both = "".join(f"{at}.1,0,97\n{at}.4,0,0\n" for at in range(start, start + 1000))
    assert "several hosts" in read(f"time,gpu,gpu_util\n{alone}{both}")[1]


def test_two_models_under_one_number_are_two_gpus():
    assert busy(read("index,name,gpu_util\n0,A100,97\n0,L4,0\n")[0]) == [[0.97, 0]]


@pytest.mark.parametrize("title", ["server", "machine", "node_id", "host_ip"])
def test_other_titles_of_a_host(title):
    text = table(f"time,{title},gpu_num,gpu_util", lambda at: f"{at},1,0,97\n{at},2,0,0")
    assert busy(read(text)[0]) == [[0.97, 0]] * 12


@pytest.mark.parametrize("prefix", ["10.0.0.{}: ", "[{}] ", "(Worker pid=12{}) "])
def test_other_prefixes_tell_hosts_apart(prefix):
    one, two = prefix.format(1), prefix.format(2)
    text = table(
        f"{one}timestamp, index, utilization.gpu [%]",
        lambda second: f"{one}{stamp(second)}, 0, 97 %\n{two}{stamp(second)}, 0, 0 %",
    )
    assert busy(read(text)[0]) == [[0.97, 0]] * 12


@pytest.mark.parametrize(
    "titles",
    [
        "gpu01 - GPU 0 util,gpu02 - GPU 0 util,other",
        "util_2,util_3,other",
        "gpu.0.gpu,gpu.1.gpu,gpu.1.memoryAllocated",
        (
            "system/gpu_0_utilization_percentage,system/gpu_1_utilization_percentage,"
            "system/gpu_0_power_usage_percentage"
        ),
    ],
)
def test_other_titles_of_a_column_for_each_gpu(titles):
    observations, _ = read(table(f"time,{titles}", lambda second: f"{second},97,0,60"))
    assert busy(observations) == [[0.97, 0]] * 12
    assert observations[0].nvml.samples[0].power_watts is None


def test_gpu_in_percent_is_not_an_index():
    observations, _ = read(table("time,GPU (%),mem_util", lambda at: f"{at},{80 + at},30", 2))
    assert busy(observations) == [[0.8], [0.81]]


def spelled(form):
    return lambda second: time.strftime(form, time.gmtime(START + second))


@pytest.mark.parametrize(
    ("title", "cell"),
    [
        ("time", spelled("%Y-%m-%d_%H-%M-%S")),
        ("time", spelled("%y%m%d%H%M%S")),
        ("created_at", spelled("%Y-%m-%dT%H:%M:%SZ")),
        ("time (minutes)", lambda second: second / 60),
        ("elapsed [msec]", lambda second: second * 1000),
    ],
)
def test_other_times(title, cell):
    observations, _ = read(table(f"{title},gpu_util", lambda row: f"{cell(30 * row)},97"))
    assert [each.at for each in observations] == pytest.approx([30 * row for row in range(12)])


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("gpu_util,mem_util,mem_used_mb,mem_total_gb", lambda _: "70,90,73728,80"),
        ("gpu_util,mem_util", lambda second: f"{65 + 3 * second},87.3"),
    ],
)
def test_other_signs_of_memory_in_use(header, row):
    observations, notes = read(table(header, row))
    assert "memory in use" in notes
    assert observations[-1].nvml.samples[0].memory_busy_ratio is None


def test_a_row_cut_short_before_nul_bytes_is_no_part_of_the_next():
    observations, _ = read("index,gpu_util\n0,97\n1" + "\0" * 99 + "0,97\n0,97\n")
    assert busy(observations) == [[0.97]] * 3


def test_a_jobs_line_with_as_many_commas_as_a_row_is_left_out():
    def rows(second):
        logged = "\n2026-03-14 10:00:00,123 INFO step, 1, 2" * (second % 4 == 1)
        return f"{stamp(second)}, 0, 97 %, 92 %{logged}"

    observations, notes = read(table("timestamp, index, gpu_util, mem_util", rows))
    assert busy(observations) == [[0.97]] * 12
    assert "line 4 is not a sample" in notes


def test_a_jobs_number_is_no_time_among_dates():
    text = table("timestamp, index, gpu_util", lambda second: f"{stamp(second)}, 0, 97")
    with pytest.raises(InputError, match='line 14: "1" is not a time'):
        read(text + "1, 200, 0.31\n")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("sm_active,tensor_active", lambda second: f"{2.6 if second == 11 else 0.9},0.9"),
        ("DCGM_FI_PROF_SM_ACTIVE,DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", lambda _: "3.4,0.9"),
    ],
)
def test_a_faulty_ratio_over_two_is_left_out(header, row):
    counters = read(table(header, row))[0][-1].dcgm[0].counters
    assert (counters.sm_active, counters.tensor) == (None, 0.9)


def test_times_of_day_sorted_by_gpu_may_pass_midnight():
    times = ("23:59:58", "23:59:59", "00:00:00", "00:00:01")
    rows = "".join(f"{gpu},{each},{97 * gpu}\n" for gpu in (0, 1) for each in times)
    assert busy(read("gpu,time,gpu_util\n" + rows)[0]) == [[0, 0.97]] * 4


def test_grafanas_padding_is_no_sample():
    text = table(
        "Time,a GPU 0 util,b GPU 0 util",
        lambda row: f"{30 * row},97,undefined\n{30 * row + 7},undefined,0",
    )
    assert busy(read(text)[0]) == [[0.97, 0]] * 12


def test_a_name_with_a_hard_space_is_the_same_model():
    assert busy(read("index,name,gpu_util\n0,Tesla T4,97\n0,Tesla\xa0T4,97\n")[0]) == [[0.97]] * 2

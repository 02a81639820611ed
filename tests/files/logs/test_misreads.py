"""Files that could be read, and wrongly."""

import random
import sqlite3

import pytest

from gpu_regime.core.errors import InputError
from tests.support import log_forms
from tests.support.log_forms import START, date, stamp
from tests.support.logs import open_log, summary_of_log

SMI = "timestamp, index, name, utilization.gpu [%]\n"


def read(text, **options):
    log = open_log("log", text.splitlines(keepends=True), **options)
    return list(log.observations), " ".join(log.notes())


def busy(observations):
    return [[sample.gpu_busy_ratio for sample in each.nvml.samples] for each in observations]


def smi_rows(count):
    return [f"{stamp(second)}.120, 0, L4, 98 %\n" for second in range(count)]


@pytest.mark.parametrize(
    "text",
    [
        "sm_active,tensor_active\n" + "1.24,0.9\n" * 5,
        "sm_active,tensor_active\n" + "0.9,0.9\n" * 5 + "1.7,0.9\n" * 5,
        "#Entity SMACT TENSO\nID\n" + "GPU 0 3.500 0.900\n" * 5,
        'DCGM_FI_PROF_SM_ACTIVE{gpu="0"} 7\nDCGM_FI_PROF_PIPE_TENSOR_ACTIVE{gpu="0"} 0.9\n',
    ],
)
def test_a_ratio_over_one_does_not_rescale_the_others(text):
    observations, notes = read(text)
    assert observations[-1].dcgm[0].counters.tensor == 0.9
    assert observations[-1].dcgm[0].counters.sm_active is None
    assert "is not from 0 to 1" in notes


def test_a_few_large_values_among_ratios_are_not_taken_for_percent():
    with pytest.raises(InputError, match=r'end its title with "\[%\]"'):
        read("sm_active\n" + "0.9\n" * 100 + "12\n" * 3)


@pytest.mark.parametrize(
    "text",
    [
        "time,system.gpu.0.gpu\n0,0.5\n",
        "time,DCGM_FI_DEV_GPU_UTIL\n0,0.5\n",
        "time,metric,value,unit\n0,gpu_util,0.5,%\n",
    ],
)
def test_a_tools_own_percent_is_never_taken_for_a_ratio(text):
    assert busy(read(text)[0]) == [[0.005]]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("gpu_util,mem_util,memory.used [MiB],memory.total [MiB]", "97,{share:.0f},{used},24000"),
        ("gpu_util,mem_util,fb_used,fb_free", "97,{share:.1f},{used},{free}"),
        ("gpu_util,mem_util,mem_used_mb", "97,{share:.1f},{used}"),
        ("gpu_util,memory_utilization", "30,88"),
        ("gpu0_util,gpu0_mem_util,gpu0_mem_used,gpu0_mem_total", "97,{share:.1f},{used},24000"),
    ],
)
def test_memory_in_use_is_not_traffic(header, row):
    amounts = (8000, 15000, 22000)
    rows = [row.format(used=each, free=24000 - each, share=each / 240) for each in amounts]
    observations, notes = read("\n".join([header, *rows, ""]))
    assert {each.nvml.samples[0].memory_busy_ratio for each in observations} == {None}
    assert "memory in use" in notes


@pytest.mark.parametrize(
    ("title", "values"), [("utilization.memory", (90, 90, 90)), ("mem_util", (90, 86, 93))]
)
def test_traffic_that_happens_to_be_near_the_memory_in_use_stays(title, values):
    rows = "".join(f"97,{value},21600,24000\n" for value in values)
    observations, _ = read(f"gpu_util,{title},mem_used,mem_total\n{rows}")
    assert observations[0].nvml.samples[0].memory_busy_ratio == 0.9


@pytest.mark.parametrize(
    ("values", "expected"),
    [({"a": 0, "": 60, "b": 70}, 0.6), ({"": 60, "a": 0, "b": 70}, 0.6), ({"a": 0, "b": 70}, 0.7)],
)
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", 'DCGM_FI_DEV_GPU_UTIL{{gpu="0",pod="{}",namespace="x"}} {}\n'),
        ("time,metric,gpu,pod,value\n", "0,DCGM_FI_DEV_GPU_UTIL,0,{},{}\n"),
        ("time,gpu,pod,gpu_util\n", "0,0,{},{}\n"),
    ],
)
def test_a_pods_series_does_not_replace_the_gpus(header, row, values, expected):
    observations, _ = read(header + "".join(row.format(*each) for each in values.items()))
    assert busy(observations) == [[expected]]
    assert [each.pod for each in observations[0].cluster.workloads] == ["a", "b"]


def test_a_pod_with_two_slices_of_a_gpu_does_not_double_the_pages():
    page = "".join(f'DCGM_FI_DEV_GPU_UTIL{{UUID="GPU-a",pod="a",vgpu="{n}"}} 50\n' for n in (0, 1))
    assert len(read(page * 3)[0]) == 3


def test_pages_are_still_read_after_a_label_has_changed_on_every_series():
    page = 'DCGM_FI_DEV_GPU_UTIL{{UUID="GPU-a",DCGM_FI_DRIVER_VERSION="{}"}} {}\n'
    observations, _ = read(page.format(550, 0) * 3 + page.format(570, 99) * 30)
    assert busy(observations)[-29:] == [[0.99]] * 29


def test_owners_follow_the_log():
    observations, _ = read(
        "time,node,gpu,pod,exported_pod,exported_namespace,hpc_job,gpu_util\n"
        "0,n1,0,dcgm-exporter-x7k2p,chat-5d9f8c7b6d-x7k2p,prod,,90\n"
        "1,n1,0,dcgm-exporter-x7k2p,,,,0\n"
        "2,n1,0,,,,4242,90\n"
    )
    owners = [[(w.namespace, w.name) for w in each.cluster.workloads] for each in observations]
    assert owners == [[("prod", "chat")], [], [("slurm", "4242")]]
    assert observations[0].nvml.gpus[0].node == "n1"


def test_series_that_only_an_unknown_label_tells_apart_are_noted():
    page = "".join(f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",site="{n}"}} 50 {START}\n' for n in "ab")
    assert "taken for the same GPU" in read(page)[1]


@pytest.mark.parametrize("spelling", ["{}", "{}.000", "{}000"])
def test_an_hour_of_timestamps_is_an_hour(spelling):
    times = [spelling.format(START + minute * 60) for minute in range(61)]
    observations, _ = read("".join(f'DCGM_FI_DEV_GPU_UTIL{{gpu="0"}} 9 {at}\n' for at in times))
    assert observations[-1].at == 3600


def test_promtools_dump_has_the_name_among_the_labels():
    series = '{Hostname="a", __name__="DCGM_FI_DEV_GPU_UTIL", gpu="0"}'
    observations, _ = read(f"{series} 98 {START}000\n{series} 0 {START + 30}000\n")
    assert (busy(observations), observations[-1].at) == ([[0.98], [0]], 30)


@pytest.mark.parametrize("given", [list, iter], ids=["a file", "a pipe"])
@pytest.mark.parametrize("form", [log_forms.sorted_by_gpu, log_forms.long_csv])
def test_a_long_file_sorted_by_gpu_keeps_its_span(form, given):
    lines = given(form(lambda second, gpu: (second % 100, 50, 300), 2100, 2))
    expected = [[second % 100 / 100] * 2 for second in range(2100)]
    assert busy(open_log("log", lines).observations) == expected


@pytest.mark.parametrize("seconds", [5, 2100])
def test_a_file_sorted_by_gpu_that_has_no_times_keeps_its_span(seconds):
    observations, _ = read("gpu,gpu_util\n" + "0,98\n" * seconds + "1,0\n" * seconds)
    assert busy(observations) == [[0.98, 0]] * seconds


@pytest.mark.parametrize(("values", "expected"), [((90, 90), None), ((90, 70), 0.7)])
def test_memory_in_use_is_told_from_traffic_after_a_long_rest(values, expected):
    rows = "0,0,0,24000\n" * 2100 + "".join(f"97,{each},21600,24000\n" for each in values * 40)
    observations, notes = read("gpu_util,mem_util,mem_used,mem_total\n" + rows)
    assert observations[-1].nvml.samples[0].memory_busy_ratio == expected
    assert ("memory in use" in notes) == (expected is None)


def test_pods_are_different_gpus_where_no_column_names_the_gpu():
    assert busy(read("time,pod,gpu_util\n0,a,98\n0,b,0\n")[0]) == [[0.98, 0]]


def test_json_that_a_job_prints_does_not_hide_its_log():
    printed = '{"metric": {"loss": 0.5}}\n{"gpu_util": 0, "step": 1}\n'
    assert busy(read(printed + SMI + "".join(smi_rows(3)))[0]) == [[0.98]] * 3


def test_a_jobs_numbers_and_times_of_day_are_not_dates():
    text = "".join(f"{date(at)}\n1315819520\n00:01:07\n0, 98 %\n" for at in (0, 60, 120))
    assert [each.at for each in read(text, columns="index,utilization.gpu")[0]] == [0, 60, 120]


def test_a_date_is_not_the_first_row_of_as_many_columns():
    text = f"{date(0)}\n0, L4, 41, 98 %, 90 %\n"
    assert busy(read(text, columns="index,name,temp,gpu_util,mem_util")[0]) == [[0.98]]


def test_a_full_disk_is_named(monkeypatch):
    store = sqlite3.connect("")
    store.execute("PRAGMA max_page_count = 1")
    monkeypatch.setattr(sqlite3, "connect", lambda *_, **__: store)
    with pytest.raises(InputError, match="disk is full; set TMPDIR"):
        read("".join(log_forms.long_csv(lambda *_: (9, 9, 9), 9, 1)))


def test_shuffled_rows_are_sorted():
    rows = [f"{second},{gpu},{second}\n" for second in range(50) for gpu in (0, 1)]
    random.Random(0).shuffle(rows)
    observations, notes = read("time,gpu,gpu_util\n" + "".join(rows))
    assert busy(observations) == [[second / 100] * 2 for second in range(50)]
    assert "in no order" in notes


@pytest.mark.parametrize(("title", "times"), [("_runtime", [0, 15]), ("run_time", [0, 1])])
def test_a_runs_duration_is_not_its_time(title, times):
    assert [each.at for each in read(f"{title},gpu_util\n30,98\n45,98\n")[0]] == times


def test_two_runs_that_both_start_at_zero_stay_one_after_the_other():
    runs = [(range(1), 10), (range(2), 90)]
    rows = [f"{at},{gpu},{value}\n" for gpus, value in runs for at in range(9) for gpu in gpus]
    observations, notes = read("elapsed,gpu,gpu_util\n" + "".join(rows))
    assert busy(observations) == [[0.1]] * 9 + [[0.9, 0.9]] * 9
    assert "goes back in time" in notes


def test_hosts_that_sample_at_different_moments_share_a_tick():
    rows = [f"{at + late},{late},0,50\n" for at in (0, 30, 60) for late in (0, 11, 22)]
    assert busy(read("time,host,gpu,gpu_util\n" + "".join(rows))[0]) == [[0.5] * 3] * 3


def test_rows_may_have_a_prefix_that_their_header_lacks():
    observations, notes = read(SMI + "".join(f"0: {row}" for row in smi_rows(3)))
    assert ([each.at for each in observations], notes) == ([0, 1, 2], "")


def test_the_tasks_of_srun_are_different_hosts():
    lines = [SMI, *smi_rows(3)]
    observations, _ = read("".join(f"0: {line}1: {line.replace('98 %', '0 %')}" for line in lines))
    assert busy(observations) == [[0.98, 0]] * 3
    assert [gpu.node for gpu in observations[0].nvml.gpus] == ["task-0", "task-1"]


@pytest.mark.parametrize(
    "other",
    [
        "epoch 1, loss 0.52, lr 0.001, step 7\n",
        "2027-01-15 08:00:03,120 INFO saved 3 files\n",
        "1,0.52,0.9\n",
        "utilization\n",
        'He said "wait\n',
        "Traceback (most recent call last):\n",
    ],
)
def test_a_jobs_own_output_is_left_out_with_a_note(other):
    observations, notes = read(SMI + other.join(smi_rows(4)))
    assert busy(observations) == [[0.98]] * 4
    assert "line 3 is not a sample" in notes


@pytest.mark.parametrize("cut", range(1, 36, 2))
def test_output_that_lands_inside_a_row_costs_that_row_at_most(cut):
    rows = smi_rows(30)
    rows[15] = f"{rows[15][:cut]}epoch 1: loss 0.52\n{rows[15][cut:]}"
    observations, notes = read(SMI + "".join(rows))
    assert {value for each in busy(observations) for value in each} == {0.98}
    assert (observations[-1].at, len(observations[-1].nvml.gpus)) == (29, 1)
    assert len(observations) >= 29
    assert "line 17" in notes


def test_a_progress_bar_before_a_row_is_not_another_gpu():
    observations, _ = read("index,gpu_util\n" + "0,98\n" * 9 + "loading 3 of 40,98\n0,98\n")
    assert len(observations[-1].nvml.gpus) == 1


def test_the_table_that_a_job_prints_once_does_not_hide_its_log():
    table = "".join(log_forms.smi_table(lambda *_: (0, 0, 30), 1, 2))
    observations, _ = read(table + "loading\n" * 700 + SMI + "".join(smi_rows(3)))
    assert busy(observations) == [[0.98]] * 3


@pytest.mark.parametrize(
    "line", ["{}", "==== {} ====", "Time: {}", "# {}", "[{}]"], ids=lambda line: line
)
def test_date_lines_time_the_rows_below(line):
    text = "".join(f"{line.format(date(at))}\n0, 98 %\n1, 0 %\n" for at in (0, 60, 120))
    observations, notes = read(text, columns="index,utilization.gpu")
    assert ([each.at for each in observations], notes) == ([0, 60, 120], "")


def test_the_dates_of_a_jobs_start_and_end_do_not_time_its_rows():
    rows = "0,98\n" * 30
    observations, _ = read(f"{date(0)}\ngpu,gpu_util\n{rows}{date(900)}\n{rows}")
    assert observations[-1].at == 59


def test_rows_under_one_date_are_gpus_if_no_column_names_them():
    text = "".join(f"{date(at)}\nutilization.gpu [%]\n98 %\n0 %\n" for at in (0, 5, 10))
    assert busy(read(text)[0]) == [[0.98, 0]] * 3


def test_rows_under_each_repeat_of_nvidia_smis_header_are_gpus():
    command = "C:\\>nvidia-smi --query-gpu=utilization.gpu,utilization.memory --format=csv\n"
    run = f"{command}utilization.gpu [%], utilization.memory [%]\n98 %, 9 %\n0 %, 0 %\n"
    assert busy(read(run * 3)[0]) == [[0.98, 0]] * 3
    timed = "".join(f"C:\\>time /T\n03:{minute} PM\n{run}" for minute in (10, 40))
    assert [each.at for each in read(timed)[0]] == [0, 1800]


def test_a_zones_name_is_not_taken_for_am_or_pm():
    times = ("11:59:59", "12:00:00", "12:59:59", "13:00:00")
    rows = "".join(f"Sat Mar 14 {each} PST 2026,98\n" for each in times)
    assert [each.at for each in read(f"time,gpu_util\n{rows}")[0]] == [0, 1, 3600, 3601]


def test_a_time_before_each_line_times_its_row():
    lines = ["index, utilization.gpu [%]", "0, 98 %", "0, 98 %"]
    text = "".join(f"2026-03-14T10:00:{5 * at:02}.5Z {line}\n" for at, line in enumerate(lines))
    assert [each.at for each in read(text)[0]] == [0, 5]


@pytest.mark.parametrize(
    "titles",
    [
        "GPU 0 Utilization (%),GPU 1 Utilization (%)",
        "gpu_util_0,gpu_util_1",
        "util_gpu0,util_gpu1",
        "gpu_util,gpu_util.1",
        "system/gpu_0_utilization_percentage,system/gpu_1_utilization_percentage",
        "gpu_id: 0/utilization.gpu (%),gpu_id: 1/utilization.gpu (%)",
        "run-7 - system/gpu.0.gpu,run-7 - system/gpu.1.gpu",
        "node-a GPU 0 util,node-b GPU 0 util",
    ],
)
def test_titles_that_name_a_gpu(titles):
    assert busy(read(f"Relative Time (Process),{titles}\n0,98,3\n")[0]) == [[0.98, 0.03]]


@pytest.mark.parametrize(
    "titles",
    [
        "gpu_util,gpu_util_95",
        "system.gpu.0.gpu,system.gpu.process.0.gpu",
        "r - system/gpu.0.gpu,r - system/gpu.0.gpu__MIN",
        "gpu0_util,min_gpu0_util",
    ],
)
def test_titles_that_only_seem_to_name_a_gpu(titles):
    assert busy(read(f"time,{titles}\n0,98,3\n")[0]) == [[0.98]]


@pytest.mark.parametrize(
    ("titles", "cells"),
    [("nvlink_tx_bytes_s,pcie_rx [MiB/s]", "5e9,2"), ("nvlink_tx_gb_s,pcie_rx_bytes", "5,2097152")],
)
def test_links_come_in_bytes_a_second(titles, cells):
    links = read(f"gpu_util,{titles}\n98,{cells}\n")[0][0].nvml.samples[0].links
    assert (links.nvlink_transmit, links.pcie_receive) == (5e9, 2 << 20)


@pytest.mark.parametrize("refresh", [1, 30])
@pytest.mark.parametrize(("watts", "regime"), [(290, "unknown"), (60, "idle")])
def test_an_energy_meter_stands_in_for_the_power_that_a_log_lacks(refresh, watts, regime):
    def millijoules(at):
        return (9000 + (at + 27) // refresh * refresh) * watts * 1000

    rows = [f"{at},A40,0,{millijoules(at)}\n" for at in range(240)]
    (gpu,) = summary_of_log(["time,name,gpu_util,energy_mj\n", *rows]).gpus
    assert gpu.verdict.regime == regime
    assert (239 - refresh) * watts <= round(gpu.sums.device.joules) <= 240 * watts


def test_a_meter_that_sticks_gives_no_power():
    rows = "".join(f"{at},0,{(9000 + min(at, 5)) * 290_000}\n" for at in range(20))
    observations, _ = read(f"time,gpu_util,energy_mj\n{rows}")
    watts = [each.nvml.samples[0].power_watts for each in observations]
    assert (watts[4], watts[-1]) == (pytest.approx(290), None)


def test_an_infinite_value_is_absent():
    page = 'DCGM_FI_DEV_GPU_UTIL{gpu="0"} 9\nDCGM_FI_DEV_POWER_USAGE{gpu="0"} +Inf\n'
    assert read(page)[0][0].nvml.samples[0].power_watts is None


def test_a_fraction_of_a_minute_is_no_fraction_of_a_second():
    observations, _ = read("time (minutes),gpu_util\n1,9\n1.5,9\n2,9\n")
    assert [each.at for each in observations] == [0, 30, 60]


def test_a_missing_row_under_one_date_does_not_swap_the_gpus_after_it():
    rounds = ["98 %\n" + "0 %\n" * (at != 2) for at in range(6)]
    text = "".join(f"{date(5 * at)}\n{rows}" for at, rows in enumerate(rounds))
    assert busy(read(text, columns="utilization.gpu")[0])[-1] == [0.98, 0]


def test_joined_runs_stay_one_after_the_other_whatever_their_columns():
    first = "elapsed,gpu,gpu_util\n" + "".join(f"{at},0,10\n" for at in range(9))
    second = "elapsed,gpu,power,util\n" + "".join(f"{at},0,70,90\n" for at in range(9))
    assert busy(read(first + second)[0]) == [[0.1]] * 9 + [[0.9]] * 9


def test_times_of_day_that_run_backwards_may_pass_midnight():
    rows = "00:00:01,4\n00:00:00,3\n23:59:59,2\n23:59:58,1\n"
    assert [each.at for each in read(f"time,gpu_util\n{rows}")[0]] == [0, 1, 2, 3]


def test_a_last_line_that_is_cut_after_a_metrics_name_is_no_other_log():
    rows = "".join(f"{stamp(at)},DCGM_FI_DEV_GPU_UTIL,0,98\n" for at in range(3))
    assert (
        busy(read(f"time,metric,gpu,value\n{rows}{stamp(3)},DCGM_FI_DEV_GPU_UTIL")[0])
        == [[0.98]] * 3
    )


@pytest.mark.parametrize("ending", ["", "\n", "\n\n", "\n^C\n"])
@pytest.mark.parametrize("kept", [24, 28, 35, 42])
def test_a_short_log_that_was_cut_opens_after_an_editor_has_ended_its_line(kept, ending):
    rows = [f"{stamp(second)}.120, 0, 98 %, 1980 MHz\n" for second in range(4)]
    text = "timestamp, index, gpu_util, clocks.sm\n" + "".join(rows[:3]) + rows[3][:kept] + ending
    assert busy(read(text)[0])[:3] == [[0.98]] * 3

import re
from contextlib import suppress
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.core.errors import InputError
from tests.support.logs import open_log, summary_of

HEADER = "time,gpu,gpu_util,dram_active\n"
ANSWER = '{"status":"success","data":{"resultType":"vector","result":[%s]}}'


def read(text, **options):
    return list(open_log("a.csv", text.splitlines(keepends=True), **options).observations)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n \n", "a.csv: the file is empty"),
        ("some notes\n", 'line 1: "some notes" is not a header'),
        (("x" * 900_000 + "\n") * 3 + HEADER, "limit of 20,000 lines and 2,097,152 characters"),
        ("x" * (1 << 20), "line 1: over the limit of 1,048,576 characters"),
        ("x," * 10_000 + HEADER, "10,004 columns are over the limit of 10,000"),
        ('<?xml version="1.0" ?>\n<nvidia_smi_log>\n', "leave out -x"),
        ('"ID","Kernel Name","Metric Name","Metric Value"\n', "give it to gpu-regime kernels"),
        ("ID,Kernel Name,launch__sm_count\n,,SM\n0,gemm,108\n", "give it to gpu-regime kernels"),
        ("ID,Kernel Name,Metric Name\n0,gemm,Mem Busy\n0,gemm,L1\n", "gpu-regime kernels"),
        ("timestamp, pid, used_gpu_memory [MiB]\n", "list of processes; log with: nvidia-smi"),
        ("[0] NVIDIA L4 | 41°C,  98 % | 900 / 23034 MB |\n", "gpustat"),
        ('vllm:num_requests_running{engine="0"} 3\n', "an engine's metrics"),
        ("NVIDIA-SMI has failed because it couldn't communicate\n", "an error from nvidia-smi"),
        ("=== 10:00:00 ===\nGPU Load: 97.0%\n", "line 2: this is a script's own text"),
        ('{"metric":{"gpu":"0"},"values":[9],"timestamps":[1]}', "VictoriaMetrics's export"),
        ("<!DOCTYPE html>\n", "a web page"),
        ("time,gpu,value\n0,0,97\n", "do not say which metric they hold"),
        (
            "time,metric,value\n0,cpu_load,97\n",
            "no samples of a metric such as DCGM_FI_DEV_GPU_UTIL",
        ),
        ("time,gpu0_util,GPU0 util\n0,1,2\n", "is the second column of one GPU's"),
        ('{"status":"error","errorType":"bad_data","error":"too many points"}', "too many points"),
        (ANSWER % "", "the query found no series"),
        (ANSWER % '{"metric":{"gpu":"0"},"value":[1,"9"]}', "no __name__"),
        ((ANSWER % '{"metric":{"__name__":"gpu_util"},"value":[1,"9"]},')[:-3], "is cut short"),
        ('{\n"hidden_size": 4096\n}\n', "this JSON is neither"),
        ('notes\n{"format":"gpu-regime-recording"}\n', "line 2: a recording starts here"),
        (HEADER, "a header, but no samples"),
        ("0, 97 %, 90 %\n", 'line 1: "0, 97 %, 90 %" is not a header'),
        ("Run 7\ntime, memory.used\n0, 5\n", 'line 2: "time, memory.used" is not a header'),
        (HEADER + "0,0,99,0.5\n1,0,lots,0.5\n", 'line 3: gpu_util: "lots" is not a number'),
        ("gpu_util;pcie_rx\n9;691,833\n9;1,691,833\n", 'pcie_rx: "1,691,833" is not a number'),
        (HEADER + "0,0,99 MiB,0.5\n", 'line 2: gpu_util: "99 MiB" is not in'),
        (HEADER + "0,0\n1,0,99,0.5\n", "line 2: 2 cells under a header of 4"),
        (HEADER + "0,0,99,0,5\n", "line 2: 5 cells under a header of 4"),
        (HEADER + "noon,0,99,0.5\n", 'line 2: "noon" is not a time'),
        (HEADER + "2026-02-30 10:00:00,0,99,0.5\n", 'line 2: "2026-02-30 10:00:00" is not a time'),
        (HEADER + "0,,99,0.5\n", "line 2: the row does not say which GPU"),
        (HEADER + "0,0,9,0.5\ngpu,gpu_util\n0,9\n", "line 3: another log starts here, and only"),
        ("gpu,gpu_util\n0,9\n" + HEADER + "0,0,9,0.5\n", "only one of the two has times"),
        ("gpu_util,gpu_util\n1,2\n", 'line 1: "gpu_util" heads two columns'),
        ("dram_active\n" + "0.5\n" * 2500 + "70\n", 'line 2502: dram_active: "70" is over 1'),
        ("time,gpu_util\n" + "".join(f"{n // 2},9\n" for n in range(8)), "add an index column"),
        ("gpu,gpu_util\n" + "".join(f"{n},9\n" for n in range(1025)), "limit of 1024 GPUs"),
        ("gpu_util\n5\ndram_active\n0.5\n" * 60, "the columns change over 100 times"),
        ("dram_active\n0.7\n0.7\n8.4\n", 'line 4: dram_active: "8.4" is over 1'),
        ("# gpu pid type sm mem command\n0 71 C 99 80 python\n", "nvidia-smi pmon"),
        ('DCGM_FI_DEV_GPU_UTIL{gpu="0" 5\n', "line 1: not a series"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_log_is_refused_with_its_line_and_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text)


@pytest.mark.parametrize("interval", [0, -1, float("nan"), float("inf")])
def test_the_sample_interval_must_be_a_time(interval):
    with pytest.raises(InputError, match="--sample-interval"):
        read("gpu_util\n5\n", sample_interval_seconds=interval)


@pytest.mark.parametrize(
    ("columns", "message"),
    [("index,memory.used", "says how busy"), ("index,name,gpu_util", "has the 3 cells")],
)
def test_columns_that_do_not_fit_are_refused(columns, message):
    with pytest.raises(InputError, match=message):
        read("0, 97 %\n", columns=columns)


def test_a_log_in_time_order_is_read_as_it_is_needed():
    lines = [HEADER, *(f"{at},0,99,0.5\n" for at in range(12_000))]
    lines[11_000] = "10999,0,99,70\n"
    observations = open_log("a.csv", lines).observations
    assert len(list(islice(observations, 8000))) == 8000
    with pytest.raises(InputError, match="line 11001"):
        list(observations)


@given(st.integers(1, 13))
def test_a_line_cut_anywhere_gives_no_wrong_figure(length):
    whole = HEADER + "10,0,100,0.75\n"
    last = read(whole + "11,0,100,0.75"[:length])[-1]
    assert (last.nvml.samples[0].gpu_busy_ratio, last.dcgm[0].counters.dram) == (1, 0.75)


SAMPLES = [
    (
        "timestamp, index, utilization.gpu [%], utilization.memory [%], power.draw [W]\n"
        "2026/03/01 10:00:00.010, 0, 97 %, 90 %, 71.5 W\n"
        "2026/03/01 10:00:01.010, 0, 9 %, 0 %, 7 W\n"
    ),
    (
        "#Time gpu sm mem pviol dram\n#HH:MM:SS Idx % % % GPM:%\n"
        "10:00:00 0 9 9 0 -\n10:00:01 0 99 9 0 7\n"
    ),
    "#Entity SMACT DRAMA DVCCTR\nID\nGPU 0 0.9 0.7 4\nGPU-I 0 0.9 N/A 0x4\nGPU 0 0.1 0.7 4\n",
    'ts;gpu_util;dram_active\n1800000000;"9,5";0,7\n1800000001;99;0,7\n1800000002;0;0\n',
    'DCGM_FI_PROF_DRAM_ACTIVE{gpu="0",GPU_I_ID="1"} 0.5 1800000000000\n' * 2,
]
PIECES = st.text(max_size=3) | st.sampled_from(
    [*',;"#:.-\n\t\0 %', "nan", "inf", "1e999", "9" * 400, "-1", "²", "٣", "time", "GPU", "1e-320"]
)


@pytest.mark.parametrize("sample", SAMPLES, ids=["smi", "dmon", "dcgmi", "export", "scrape"])
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), PIECES), max_size=4))
def test_a_damaged_log_is_read_or_refused_and_never_crashes(sample, edits):
    for place, removed, piece in edits:
        at = int(place * len(sample))
        sample = sample[:at] + piece + sample[at + removed :]
    with suppress(InputError):
        log = open_log("a.csv", sample.splitlines(keepends=True))
        for gpu in summary_of(log).gpus:
            assert 0 <= (gpu.verdict.dram_ratio or 0) <= 1
            assert all(span.start <= span.end for span in gpu.timeline)

"""Other people's recordings of real servers, as the windows that the curve takes.

Each is first made into `Counters`: what an engine would have exported, sample by sample.
"""

import csv
import gzip
import re
from datetime import datetime
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from gpu_regime.fleet.curve.load import Load
from tests.support.components import recordings
from tests.support.serving_simulator import START


class Counters(NamedTuple):
    """Each column has one value for each sample. Counts are of the time since the one before."""

    at: np.ndarray
    request_seconds: np.ndarray
    tokens: np.ndarray
    prompt_tokens: np.ndarray = np.nan
    request_steps: np.ndarray = np.nan
    steps: np.ndarray = np.nan
    finished: np.ndarray = np.nan
    preemptions: np.ndarray = np.nan
    running: np.ndarray = np.nan
    waiting: np.ndarray = np.nan
    kv_usage: np.ndarray = np.nan
    cached_tokens: np.ndarray = np.nan
    dram: np.ndarray = np.nan
    first_tokens: np.ndarray = np.nan
    first_token_seconds: np.ndarray = np.nan

    def load(self, seconds=60):
        window = np.ceil(self.at / seconds).astype(int)
        ends, index = np.unique(window, return_inverse=True)
        sums = Counters(*(np.bincount(index, np.broadcast_to(each, index.shape)) for each in self))
        samples = np.bincount(index)
        with np.errstate(all="ignore"):
            return Load.of(
                ends * seconds,
                seconds=seconds,
                decoding=sums.request_seconds / seconds,
                tokens_per_second=sums.tokens / seconds,
                tokens_per_step=sums.tokens / sums.request_steps,
                steps_per_second=sums.steps / seconds,
                context_tokens=sums.cached_tokens / sums.running,
                prompt_tokens_per_second=sums.prompt_tokens / seconds,
                requests_per_second=sums.finished / seconds,
                preemptions_per_second=sums.preemptions / seconds,
                running=sums.running / samples,
                waiting=sums.waiting / samples,
                kv_usage_ratio=sums.kv_usage / samples,
                dram_active_ratio=sums.dram / samples,
                first_token_seconds=sums.first_token_seconds / sums.first_tokens,
            )

    def stretched(self, since, ratio):
        """From this time on, the same steps take `ratio` times as long."""
        late = np.where(self.at > since, ratio, 1)
        return self._replace(
            at=since + (self.at - since) * late,
            request_seconds=self.request_seconds * late,
            dram=self.dram / late,
        )


def rows(name):
    path = recordings("serving") / name
    with (gzip.open if name.endswith(".gz") else open)(path, "rt") as file:
        return list(csv.DictReader(file))


def column(table, name):
    return np.array([float(row[name] or "nan") for row in table])


def _times(table, name):
    return np.array([datetime.fromisoformat(row[name] + "Z").timestamp() for row in table])


def a40(gpus):
    table = rows(f"a40-qwen7b-tp{gpus}-1s.csv.gz")
    return Counters(
        at=column(table, "t"),
        request_seconds=column(table, "request_seconds"),
        tokens=column(table, "generated_tokens"),
        prompt_tokens=column(table, "prompt_tokens"),
        steps=column(table, "steps"),
        running=np.nan_to_num(column(table, "running")),
        waiting=np.nan_to_num(column(table, "waiting")),
        kv_usage=np.nan_to_num(column(table, "kv_usage")),
        cached_tokens=np.nan_to_num(column(table, "mean_cached_tokens")),
    )


def _log_lines(table, kv_tokens):
    """vLLM's log line has rates over ten seconds, and gauges of their last moment."""
    running, tokens = column(table, "running"), 10 * column(table, "gen_tok_s")
    return Counters(
        at=_times(table, "time"),
        request_seconds=10 * running,
        tokens=tokens,
        prompt_tokens=10 * column(table, "prompt_tok_s"),
        running=running,
        waiting=column(table, "waiting"),
        kv_usage=column(table, "kv_pct") / 100,
        cached_tokens=column(table, "kv_pct") / 100 * kv_tokens,
    )


def gb300():
    return _log_lines(rows("gb300-kimi-k2.5-10s.csv.gz"), 3_098_848)


def h200(log):
    """The size of the KV cache was not recorded, and differs, so the context is unknown."""
    table = [row for row in rows("h200-changes-10s.csv") if row["log"].endswith(log)]
    counters = _log_lines(table, np.nan)
    gain = np.nan_to_num(column(table, "accept_len"), nan=1)
    return counters._replace(request_steps=counters.tokens / gain)


def a100():
    """The recording keeps some steps of each run, which are played over again for two minutes.

    It shows no prompts, though 2% of the steps take over 150 ms and probably carry some.
    """
    table = []
    for _, group in groupby(rows("a100-70b-steps.csv.gz"), lambda row: row["job_name"]):
        run = list(group)
        table += run * round(120e6 / column(run, "duration_us").sum())
    seconds, batch = column(table, "duration_us") / 1e6, column(table, "batch_size")
    context = column(table, "avg_input_length") + column(table, "avg_output_length")
    return Counters(
        at=START + np.cumsum(seconds),
        request_seconds=batch * seconds,
        tokens=batch,
        steps=np.ones(len(table)),
        running=batch,
        cached_tokens=batch * context,
    )


def _runs(table, keys):
    """Runs with cumulative counters, one after the other."""
    parts, start = [], START
    for _, group in groupby(table, lambda row: [row[key] for key in keys]):
        run = list(group)
        at, running = column(run, "t"), column(run, "num_requests_running")
        usage = column(run, "gpu_cache_usage_perc")

        def moved(name, run=run):
            return np.diff(column(run, name), prepend=float(run[0][name]))

        counters = Counters(
            at=start + at,
            request_seconds=running * np.diff(at, prepend=at[0]),
            tokens=moved("generation_tokens_total"),
            prompt_tokens=moved("prompt_tokens_total"),
            finished=moved("request_success_total"),
            preemptions=moved("num_preemptions_total"),
            running=running,
            waiting=column(run, "num_requests_waiting"),
            kv_usage=usage,
            cached_tokens=usage * 16 * column(run, "num_gpu_blocks"),
            dram=0.77 * column(run, "mem_util") / 100,
        )
        parts.append(np.broadcast_arrays(*counters))
        start += at[-1]
    return Counters(*np.concatenate(parts, axis=1))


def h100(model):
    table = [row for row in rows("h100-batch-x-output.csv.gz") if row["model"] == model]
    return _runs(table, ("output_len", "max_num_seqs"))


def h100_neighbours(model, batch_limit, servers):
    wanted = [model, str(batch_limit), str(servers), "0"]
    keys = ("model", "max_num_seqs", "servers_on_gpu", "server")
    return _runs(
        [r for r in rows("h100-neighbours.csv.gz") if [r[k] for k in keys] == wanted], keys
    )


def a10g(experiment):
    table = [row for row in rows("a10g-series.csv") if row["experiment"] == str(experiment)]
    tokens = column(table, "decode_token_throughput")
    return Load.of(
        _times(table, "timestamp"),
        seconds=30,
        decoding=tokens * column(table, "itl_avg_ms") / 1000,
        tokens_per_second=tokens,
        prompt_tokens_per_second=column(table, "prefill_token_throughput"),
        requests_per_second=column(table, "request_success_rate"),
        running=column(table, "num_requests_running"),
        waiting=column(table, "num_requests_waiting"),
        kv_usage_ratio=column(table, "kv_cache_usage_avg"),
        preemptions_per_second=column(table, "preemption_rate"),
        first_token_seconds=column(table, "ttft_avg_ms") / 1000,
        dram_active_ratio=column(table, "dram_active"),
    )


def vllm_counters(samples):
    """From rows of a metric's name, its labels, a time and a value."""
    at = np.unique([each[2] for each in samples if each[0] == "vllm:num_requests_running"])

    def gauge(name, label=""):
        total = np.zeros(len(at))
        for metric, labels, time, value in samples:
            if metric == f"vllm:{name}" and label in labels:
                total[np.searchsorted(at, time)] += value
        return total

    def moved(*series):
        values = gauge(*series)
        return np.diff(values, prepend=values[0])

    config = next(each[1] for each in samples if each[0] == "vllm:cache_config_info")
    kv_tokens = int(re.search(r'kv_cache_size_tokens="(\d+)"', config)[1])
    return Counters(
        at=at,
        request_seconds=moved("inter_token_latency_seconds_sum"),
        tokens=moved("inter_token_latency_seconds_count"),
        prompt_tokens=moved("prompt_tokens_by_source_total", "local_compute"),
        steps=moved("iteration_tokens_total_count"),
        finished=moved("request_success_total"),
        preemptions=moved("num_preemptions_total"),
        running=gauge("num_requests_running"),
        waiting=gauge("num_requests_waiting"),
        kv_usage=gauge("kv_cache_usage_perc"),
        cached_tokens=gauge("kv_cache_usage_perc") * kv_tokens,
        first_tokens=moved("time_to_first_token_seconds_count"),
        first_token_seconds=moved("time_to_first_token_seconds_sum"),
    )


def open_loop():
    """The real vLLM with a sleeping executor, and the start and end of each of its phases."""
    table = rows("vllm-open-loop/vllm-series.csv.gz")
    samples = [(r["metric"], r["labels"], float(r["unix_time"]), float(r["value"])) for r in table]
    phases = rows("vllm-open-loop/changes.csv")
    times = {row["phase"]: (float(row["start_unix"]), float(row["end_unix"])) for row in phases}
    return vllm_counters(samples), times


def unchanged():
    """The servers that must never page, by name."""
    models = ("llama-2-7b", "llama-2-13b", "opt-1.3b", "opt-2.7b")
    servers = {"a40-tp1": a40(1), "a40-tp2": a40(2), "gb300": gb300(), "a100": a100()}
    return servers | {f"h100-{model}": h100(model) for model in models}


def known_changes():
    """Loads from before and after one change, by name."""

    def busy(log):
        # A window in which the benchmark began or ended has gauges that miss part of it.
        load = h200(log).load(10)
        return load[(load.running > 0) & (np.roll(load.running, 1) > 0.9 * load.running)]

    counters, phases = open_loop()
    load = counters.load(15)
    healthy = load.between(phases["r1"][0], phases["r4"][1])
    changes = {
        "eager mode": (busy("log_base.txt"), busy("log_eager.txt")),
        "speculation off": (busy("log_base.txt"), busy("log_nospec.txt")),
        "another CPU governor": (busy("log_base.txt"), busy("log_perfgov.txt")),
        "NCCL without P2P": (busy("log_qwen_tp2.txt"), busy("log_qwen_tp2_nop2p.txt")),
        "NVLink taken out": (busy("log_qwen_tp4_nvlink.txt"), busy("log_qwen_tp4.txt")),
    }
    for limit, servers in product((96, 256), (2, 4)):
        changes[f"{servers} servers on one GPU, batch {limit}"] = tuple(
            h100_neighbours("opt-1.3b", limit, each).load(15) for each in (1, servers)
        )
    changes["2 larger servers on one GPU"] = tuple(
        h100_neighbours("opt-2.7b", 96, each).load(15) for each in (1, 2)
    )
    for phase in ("step14", "restored", "prompt25", "sessions", "n4", "burst", "overload"):
        changes[f"vLLM {phase}"] = (healthy, load.between(phases[phase][0] + 15, phases[phase][1]))
    return changes

"""Builds two hours of made-up series, in the shapes that real scrape configs give them."""

from tests.support.history import START, new_series

END = START + 7200
TIMES = range(START + 30, END + 1, 30)
FIRST, SECOND = TIMES[:120], TIMES[120:]
H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"
# Graphics, tensor and DRAM activity, the two utilisations in percent, and watts.
CHAT, TRAIN, IDLE = (0.99, 0.09, 0.76, 99, 96, 480), (1, 0.72, 0.31, 100, 40, 680), (0,) * 5 + (75,)
STARVED = (0.38, 0.17, 0.12, 38, 15, 270)
OLD_NAMES = (
    *("PROF_GR_ENGINE_ACTIVE", "PROF_PIPE_TENSOR_ACTIVE", "PROF_DRAM_ACTIVE"),
    *("DEV_GPU_UTIL", "DEV_MEM_COPY_UTIL", "DEV_POWER_USAGE"),
)
NEW_NAMES = (
    *("PROF_GR_ENGINE_UTIL_RATIO", "PROF_TENSOR_UTIL_RATIO", "PROF_DRAM_UTIL_RATIO"),
    *("DEV_GPU_UTIL_RATIO", "DEV_MEMORY_UTIL_RATIO", "DEV_BOARD_POWER_WATTS"),
)
FREE = {"namespace": "gpu-operator", "pod": "nvidia-dcgm-exporter-bcdfg"}


def held(namespace, pod):
    """The labels that a ServiceMonitor gives a GPU that a pod holds."""
    return FREE | {"exported_namespace": namespace, "exported_pod": pod}


class Lab:
    """Each series gets the label `cluster`, so that one server can hold many fleets."""

    def __init__(self):
        self.cluster = None
        self._points = {}

    def put(self, name, labels, value, times=TIMES):
        """`value` may be a function of the time."""
        pairs = sorted((k, str(v)) for k, v in (labels | {"cluster": self.cluster}).items() if v)
        points = self._points.setdefault((name, tuple(pairs)), {})
        points.update((at, value(at) if callable(value) else value) for at in times)

    def gpu(self, figures, number=0, times=TIMES, *, names=OLD_NAMES, moves=True, **labels):
        """dcgm-exporter's default fields. Those that are not whole numbers move by about 0.1%."""
        own = {"job": "dcgm", "Hostname": "n1", "UUID": f"GPU-{number}", "modelName": H100}
        for name, value in zip(names, figures, strict=True):
            share = moves * ("PROF" in name or "POWER" in name) / 5000

            def reading(at, value=value, share=share):
                return round((value(at) if callable(value) else value) * (1 - at % 11 * share), 5)

            if value is not None:
                self.put(f"DCGM_FI_{name}", own | labels, reading, times)

    def vllm(self, times=TIMES, step=0.01, prefix="vllm:", **labels):
        """32 requests at a time. `step` may be a function of the time."""
        own = {"job": "vllm", "instance": f"{labels['pod']}:8000", "model_name": "m"} | labels
        self.put(f"{prefix}num_requests_running", own, 32, times)
        totals = {}
        for at in times:
            steps = 1 / (step(at) if callable(step) else step)
            rates = {"generation_tokens_total": 32 * steps, "iteration_tokens_total_count": steps}
            rates |= {"inter_token_latency_seconds_count": 32 * steps, "prompt_tokens_total": 0}
            for name, rate in (rates | {"inter_token_latency_seconds_sum": 32}).items():
                totals[name] = totals.get(name, 0) + 30 * rate
                self.put(prefix + name, own, totals[name], [at])

    def daemon(self, samples, number=0, missed=(), **labels):
        """gpu-regime's own series, from (time, workload or None, regime, watts) for each sample."""
        own = {"job": "gpu-regime", "node": "n1", "uuid": f"GPU-{number}"} | labels
        seconds, joules = dict.fromkeys(("compute", "memory", "latency", "idle"), 0), 0
        for at, workload, regime, watts in samples:
            seconds[regime], joules = seconds[regime] + 30, joules + 30 * watts
            if at in missed:
                continue
            owner = {"workload_namespace": workload and "ml", "workload": workload}
            self.put("gpu_regime_workload_info", own | owner, 1, [at])
            self.put("gpu_regime_energy_joules_total", own, joules, [at])
            for name, value in seconds.items():
                self.put("gpu_regime_state_seconds_total", own | {"regime": name}, value, [at])

    def series(self):
        series = new_series()
        series.update((key, sorted(points.items())) for key, points in self._points.items())
        return series

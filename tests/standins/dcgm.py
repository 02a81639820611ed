"""A stand-in for dcgm-exporter, on loopback."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Each figure's name after DCGM_FI_ and the factor to its unit: in release 4.8, then in 4.9. The
# names are those of each release's etc/default-counters.csv.
FIELDS = {
    "graphics": (("PROF_GR_ENGINE_ACTIVE", 1), ("PROF_GR_ENGINE_UTIL_RATIO", 1)),
    "sm_active": (("PROF_SM_ACTIVE", 1), ("PROF_SM_UTIL_RATIO", 1)),
    "sm_occupancy": (("PROF_SM_OCCUPANCY", 1), ("PROF_SM_OCCUPANCY_RATIO", 1)),
    "dram": (("PROF_DRAM_ACTIVE", 1), ("PROF_DRAM_UTIL_RATIO", 1)),
    "tensor": (("PROF_PIPE_TENSOR_ACTIVE", 1), ("PROF_TENSOR_UTIL_RATIO", 1)),
    "fp64": (("PROF_PIPE_FP64_ACTIVE", 1), ("PROF_FP64_UTIL_RATIO", 1)),
    "fp32": (("PROF_PIPE_FP32_ACTIVE", 1), ("PROF_FP32_UTIL_RATIO", 1)),
    "fp16": (("PROF_PIPE_FP16_ACTIVE", 1), ("PROF_FP16_UTIL_RATIO", 1)),
    "integer": (("PROF_PIPE_INT_ACTIVE", 1), ("PROF_INT_UTIL_RATIO", 1)),
    "gpu_busy": (("DEV_GPU_UTIL", 100), ("DEV_GPU_UTIL_RATIO", 1)),
    "memory_busy": (("DEV_MEM_COPY_UTIL", 100), ("DEV_MEMORY_UTIL_RATIO", 1)),
    "watts": (("DEV_POWER_USAGE", 1), ("DEV_BOARD_POWER_WATTS", 1)),
    "joules": (("DEV_TOTAL_ENERGY_CONSUMPTION", 1000), ("DEV_GPU_ENERGY_JOULES_TOTAL", 1)),
    "sm_clock_mhz": (("DEV_SM_CLOCK", 1), ("DEV_SM_CLOCK_HERTZ", 1e6)),
    "used_mib": (("DEV_FB_USED", 1), ("DEV_FB_USED_BYTES", 1 << 20)),
}
RELEASES = ("4.8", "4.9")
_DRIVER_LABELS = ("DCGM_FI_DRIVER_VERSION", "DCGM_FI_SYSTEM_DRIVER_VERSION")


class FakeDcgm:
    """
    with FakeDcgm(refresh_seconds=1) as dcgm:   # .url
        dcgm.set(gpu.uuid, graphics=1, tensor=0.14, dram=0.78)   # ratios, as DCGM gives them
        dcgm.set(gpu.uuid, gpu_instance_id=1, dram=0.3, pods=["a", "b"])
        dcgm.frozen = True     # or .status = 500, .page = b"..." or .release = "4.9"

    With `refresh_seconds`, the last digits of busy counters move at each refresh, as real ones do.
    Without it they stay exactly as set.
    """

    def __init__(self, refresh_seconds=None, release="4.8"):
        self.status = 200
        self.release = release
        self.frozen = False
        self.page = None  # served in place of the values
        self._refresh_seconds = refresh_seconds
        self._entities = {}
        self._noise = 0.0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.dcgm = self
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/metrics"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def set(self, uuid, gpu_instance_id=None, pods=(), **counters):
        """Replaces all that this GPU or instance shows."""
        self._entities = self._entities | {(uuid, gpu_instance_id): (pods, counters)}

    def render(self):
        if self._refresh_seconds and not self.frozen:
            self._noise = time.monotonic() // self._refresh_seconds % 97 * 1e-6
        lines = ['DCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="GPU-other"} 40']
        lines += self.page_of(self.release, self._entities, self._noise)
        return "\n".join(lines).encode() + b"\n"

    @staticmethod
    def page_of(release, entities, noise=0.0):
        lines, column = [], RELEASES.index(release)
        for figure, names in FIELDS.items():
            name, factor = f"DCGM_FI_{names[column][0]}", names[column][1]
            lines.append(f"# TYPE {name} gauge")
            for (uuid, instance), (pods, figures) in entities.items():
                if (value := figures.get(figure)) is None:
                    continue
                labels = f'gpu="0",UUID="{uuid}",device="nvidia0",modelName="NVIDIA A100"'
                labels += f',{_DRIVER_LABELS[column]}="580.65"'
                if instance is not None:
                    labels += f',GPU_I_PROFILE="3g.40gb",GPU_I_ID="{instance}"'
                owner = 'namespace="ml",container="main",pod='
                copies = [f'{labels},{owner}"{pod}"' for pod in pods] or [labels]
                value = value * factor - noise * (value > 0.001 and "_PROF_" in name)
                lines += [f"{name}{{{each}}} {value:f}" for each in copies]
        return lines


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        dcgm = self.server.dcgm
        body = dcgm.render() if dcgm.page is None else dcgm.page
        self.send_response(dcgm.status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

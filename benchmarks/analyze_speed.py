"""Times `gpu-regime analyze` on generated logs of 8 GPUs at 1 Hz, and shows its peak memory.

    python -m benchmarks.analyze_speed [HOURS]

Every GPU works all the time and every figure is random, which is the slowest case.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GPUS = 8


def smi_csv(seconds, draw):
    yield (
        "timestamp, index, name, power.draw [W], power.limit [W], temperature.gpu, "
        "utilization.gpu [%], utilization.memory [%], clocks.current.sm [MHz]\n"
    )
    for second in range(seconds):
        stamp = time.strftime("%Y/%m/%d %H:%M:%S", time.gmtime(1_800_000_000 + second))
        for gpu in range(GPUS):
            yield (
                f"{stamp}.{gpu * 3:03}, {gpu}, NVIDIA H100 80GB HBM3, {draw(400, 700):.2f} W, "
                f"700.00 W, {draw(50, 70):.0f}, {draw(90, 100):.0f} %, {draw(80, 99):.0f} %, "
                "1980 MHz\n"
            )


def dcgmi_dmon(seconds, draw):
    for second in range(seconds):
        if second % 3 == 0:
            yield "#Entity  POWER  GRACT  SMACT  SMOCC  TENSO  DRAMA  FP64A  FP32A  FP16A\nID  W\n"
        for gpu in range(GPUS):
            ranges = ((0.9, 1), (0.8, 0.9), (0.1, 0.3), (0.1, 0.3), (0.6, 0.8), *[(0, 0.1)] * 3)
            ratios = "  ".join(f"{draw(*each):.3f}" for each in ranges)
            yield f"GPU {gpu}  {draw(400, 700):.3f}  {ratios}\n"


def dcgm_csv(seconds, draw):
    yield "timestamp,gpu,power_w,gpu_util_pct,mem_util_pct,sm_active,tensor_active,dram_active\n"
    for second in range(seconds):
        for gpu in range(GPUS):
            yield (
                f"{1_800_000_000 + second + gpu / 1000:.3f},{gpu},{draw(400, 700):.1f},"
                f"{draw(90, 100):.0f},{draw(80, 99):.0f},{draw(0.8, 0.9):.6f},"
                f"{draw(0.1, 0.3):.6f},{draw(0.6, 0.8):.6f}\n"
            )


def measure(log, hours):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        with path.open("w") as file:
            file.writelines(log(round(hours * 3600), random.Random(0).uniform))
        command = [sys.executable, "-m", "gpu_regime", "analyze", str(path), "--json"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"analyze failed on {log.__name__}")
        cpu_seconds, mebibytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
        print(f"{log.__name__:12} {hours:4g} h  {cpu_seconds:5.1f} s of CPU  {mebibytes:4.0f} MiB")


if __name__ == "__main__":
    day = float(sys.argv[1]) if len(sys.argv) > 1 else 24
    for each in (smi_csv, dcgmi_dmon, dcgm_csv):
        measure(each, day / 12)
        measure(each, day)

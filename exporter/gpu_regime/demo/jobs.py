"""What runs on the simulated node, and when."""

import functools
import json

from msgspec import Struct, structs

from gpu_regime.core.engines import Role
from gpu_regime.core.roofline.models import Model
from gpu_regime.core.roofline.step import prefill
from gpu_regime.demo.physics import Work
from gpu_regime.demo.simulated_engine import EngineSetup, Traffic
from gpu_regime.roofline.model_config import model_from_text

GPU_COUNT = 8
# The bad release comes soon enough to watch, and stays long enough for a 10-minute alert.
FIRST_REGRESSION_SECONDS = 30.0
RELEASE_SECONDS = 1800.0
# This long after it, two training jobs go wrong as well, until the release is rolled back.
TRAINING_TROUBLE_AFTER_SECONDS = 60.0

_PROMPT_TOKENS = 4096
_HOST_SECONDS_EAGER = 0.021
_ALL_REDUCE_SECONDS = 0.002


class Serving(Struct, frozen=True):
    model_name: str
    server: EngineSetup
    traffic: Traffic


class Job(Struct, frozen=True):
    name: str
    namespace: str
    gpus: tuple[int, ...]
    work: Work | Serving
    revision: str = "v1"
    role: Role | None = None
    has_gpm: bool = True
    power_capped_mhz: float | None = None
    nvlink_rate: float = 0.0  # bytes a second, each way
    overheated_gpu: int | None = None  # the job's other GPUs wait for it in each step
    # For how many seconds it works, and then waits for its data.
    bursts: tuple[float, float] | None = None


def jobs_at(seconds: float) -> tuple[Job, ...]:
    release, since = divmod(seconds - FIRST_REGRESSION_SECONDS, RELEASE_SECONDS)
    regressed = release >= 0 and release % 2 == 0
    return _jobs(regressed, regressed and since >= TRAINING_TROUBLE_AFTER_SECONDS)


@functools.cache
def _jobs(regressed: bool, training_trouble: bool) -> tuple[Job, ...]:
    """GPU 4 is idle until the training jobs go wrong."""
    small = EngineSetup(llama(4096, 14336, layers=32, heads=32))
    large = EngineSetup(
        llama(8192, 28672, layers=80, heads=64), gpus=2, collective_seconds=_ALL_REDUCE_SECONDS
    )
    # CUDA graphs were switched off, so each step waits for hundreds of launches from Python.
    eager = structs.replace(small, host_seconds=_HOST_SECONDS_EAGER)
    prompt = prefill(small.model, _PROMPT_TOKENS)
    # Backward costs twice the forward pass. Activations and the optimiser move many weights' worth.
    training = Work(3 * prompt.flops, 25 * prompt.bytes, small_kernel_seconds=0.08)
    long_answers = Traffic(prompt_tokens=200, output_tokens=1400, users=16)
    support = Serving(
        "llama-3.1-8b", eager if regressed else small, structs.replace(long_answers, users=8)
    )
    prompts_only = Traffic(_PROMPT_TOKENS, output_tokens=1, users=1, spread=0.0)
    prefilling = Serving("llama-3.1-8b", small, prompts_only)
    # A quarter of its time is prefill, so its GPUs read under 70% although its decode is healthy.
    assistant = Serving("llama-3.1-70b", large, Traffic(500, output_tokens=110, users=24))
    pretrain = Job("pretrain", "training", (3,), training, power_capped_mhz=1755)
    # "100% utilisation" from tiny kernels, on a GPU whose counters are not to be had.
    last = Job("ranker", "search", (7,), Work(2e9, 1e8, 0.00005, 0.002), has_gpm=False)
    if training_trouble:
        pretrain = structs.replace(pretrain, gpus=(3, 4), nvlink_rate=1.5e9, overheated_gpu=4)
        last = Job("finetune", "training", (7,), training, bursts=(2, 3))
    return (
        Job("chat", "inference", (0,), Serving("llama-3.1-8b", small, long_answers)),
        Job("support-bot", "inference", (1,), support, "v2" if regressed else "v1"),
        Job("chat-prefill", "inference", (2,), prefilling, role=Role.PREFILL),
        pretrain,
        Job("assistant", "inference", (5, 6), assistant, nvlink_rate=8e9),
        last,
    )


def llama(hidden: int, intermediate: int, layers: int, heads: int) -> Model:
    shape = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    }
    return model_from_text(json.dumps(shape))

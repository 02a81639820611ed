"""The verdicts on other people's recordings of real GPUs, whose labels are model-labelled."""

import pytest

from benchmarks import confusion
from gpu_regime.core.regime.records import Regime
from gpu_regime.files.summary import analyze
from tests.support.components import ROOT, recordings

pytestmark = pytest.mark.xdist_group("telemetry")


@pytest.fixture(scope="module")
def cases():
    return [
        case for name in ("telemetry", "calibration") for case in confusion.cases(recordings(name))
    ]


def test_few_working_gpus_are_wrong_or_unknown_and_no_miss_is_sure(cases):
    assert {case.expected for case in cases} == set(Regime)
    working = [case for case in cases if case.expected not in ("idle", "unknown")]
    misses = confusion.misses(cases)
    unknown = [case for case in misses if case.verdict.regime == "unknown"]
    assert len(misses) - len(unknown) <= 0.05 * len(working)
    assert len(unknown) <= 0.15 * len(working)
    assert all(case.verdict.confidence == "low" for case in misses)


@pytest.mark.parametrize(
    ("folder", "name", "cause"),
    [
        ("telemetry", "h200_vllm_kimi_tp8_c16_comms.dcgmi.txt", "communication"),
        ("fleet", "h100x8-tp-pp-nvlink.csv", "communication"),
        ("telemetry", "h200_vllm_qwen35b-a3b_c1_eager.dcgmi.txt", "few_sms"),
        ("telemetry", "h100_train_fsdp_cpu_offload.dcgm.csv", "gaps"),
        ("telemetry", "h100_train_3b_gradaccum.dcgm.csv", None),
    ],
)
def test_the_links_name_communication_and_only_where_there_is_some(folder, name, cause):
    gpus = analyze([str(recordings(folder) / name)])[0].gpus
    assert {gpu.verdict.cause for gpu in gpus if gpu.verdict.regime != "idle"} == {cause}
    assert not any(gpu.straggler for gpu in gpus)


def test_the_docs_show_todays_table(cases):
    table, _, _ = confusion.report(cases).partition("\n- ")
    assert table in (ROOT / "docs" / "how-it-works" / "regime.md").read_text()


def test_the_label_does_not_flap_on_decode_with_stalls():
    path = recordings("telemetry") / "rtx5090_vllm_llama3-8b_decode_stalls.dcgm.csv"
    summary, _ = analyze([str(path)])
    assert [stretch.regime for stretch in summary.gpus[0].timeline] == ["memory"]

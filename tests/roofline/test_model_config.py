import gzip
import json

import pytest

from gpu_regime.core.errors import InputError
from gpu_regime.core.roofline.models import ModelSettings
from gpu_regime.roofline.model_config import load_model
from gpu_regime.server.config.config_file import parse_config
from tests.support.components import recordings
from tests.support.models import TINY, model_of

TEXT = json.dumps(TINY, indent=2)
# Billions of parameters in the language model, as transformers 5.27 builds it on the meta device.
COUNTED_BY_TRANSFORMERS = {
    "MiniMaxAI--MiniMax-M3": 426.17,
    "Qwen--Qwen3.5-27B": 26.90,
    "Qwen--Qwen3.5-35B-A3B": 34.66,
    "XiaomiMiMo--MiMo-V2-Flash": 308.78,
    "deepseek-ai--DeepSeek-V3.2": 671.88,
    "deepseek-ai--DeepSeek-V4-Flash": 284.33,
    "google--gemma-4-26B-A4B": 25.23,
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": 31.58,
    "ome-llama3_2_11b_vision": 9.78,
    "ome-llava_1.5_7b_hf": 6.74,
    "stepfun-ai--Step-3.7-Flash": 195.84,
    "zai-org--GLM-5.2": 743.38,
}


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(TEXT.encode(), mtime=0),
        json.dumps(TINY | {"time_step_limit": [0, float("inf")]}).encode(),
    ],
    ids=["bom", "utf-16", "gzip", "infinity"],
)
def test_a_folder_stands_for_its_config_however_that_was_saved(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    assert load_model(str(tmp_path)) == model_of(TINY)


@pytest.mark.parametrize(
    ("text", "message"),
    [(TEXT[:-9], "not valid JSON.*line"), (" " * (17 << 20), "over the limit")],
    ids=["cut", "huge"],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(InputError, match=rf"m\.json: {message}"):
        load_model(str(tmp_path / "m.json"))


def test_modelopts_file_beside_the_config_gives_the_dtypes(tmp_path):
    (tmp_path / "config.json").write_text(TEXT)
    described = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(described))
    for path in (tmp_path, tmp_path / "config.json"):
        model = load_model(str(path))
        assert (model.dtype, model.attention.kv_dtype) == ("nvfp4", "fp8")
    (tmp_path / "hf_quant_config.json").write_text("{")
    with pytest.raises(InputError, match=r"hf_quant_config\.json: not valid JSON"):
        load_model(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "dtype", "noted"),
    [
        ("Tiny-NVFP4/config.json", None, True),
        ("tiny-fp8.json", None, True),
        ("Tiny-NVFP4/config.json", "bf16", False),
        ("fp8-trials/tiny.json", None, False),
        ("Print4/config.json", None, False),
    ],
)
def test_a_quantised_name_on_a_16_bit_config_is_noted(tmp_path, name, dtype, noted):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(TEXT)
    model = load_model(ModelSettings(config=str(path), dtype=dtype))
    assert any("hf_quant_config.json" in note for note in model.notes) == noted


def test_a_hub_name_is_not_fetched():
    with pytest.raises(InputError, match="nothing is downloaded"):
        load_model("some-lab/some-model")


@pytest.mark.parametrize("count", ["70B", "70e9", "70000000000", "7.0e+10"])
def test_config_takes_a_count_as_people_write_it(count):
    text = f"engines:\n- {{url: 'http://127.0.0.1:1', gpus: [0], model: {{parameters: {count}}}}}"
    assert load_model(parse_config("c", text).settings.engines[0].model).parameters == 70e9


def test_published_configs_give_their_published_sizes():
    folder = recordings("models")
    entries = json.loads((folder / "manifest.json").read_text())
    expected = {each["file"]: each["expected"] for each in entries if "config" in each["format"]}
    assert len(expected) >= 12
    for name, sizes in expected.items():
        model = load_model(str(folder / name))
        published = [sizes["parameters_billions"], sizes["active_parameters_billions"]]
        counted = [model.parameters / 1e9, model.active_parameters / 1e9]
        assert counted == pytest.approx(published, rel=0.002), name


def test_every_current_decoder_is_counted():
    paths = sorted(recordings("models-current").glob("*-*.json"))
    models = {path.stem: load_model(str(path)) for path in paths if "bge" not in path.stem}
    assert len(models) >= 81
    for name, billions in COUNTED_BY_TRANSFORMERS.items():
        assert models[name].parameters / 1e9 == pytest.approx(billions, rel=0.002), name

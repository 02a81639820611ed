import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.core.errors import InputError
from gpu_regime.core.settings import Settings
from gpu_regime.server.config.config_file import lenient_settings, parse_config, read_config
from gpu_regime.server.config.yaml_loader import Document

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
BAD = {
    "misspelt key": ("\nintervall: 1s", ':2: intervall: unknown key (did you mean "interval"?)'),
    "key in capitals": ("Window: 5s", ':1: Window: unknown key (did you mean "window"?)'),
    "nested unknown key": (
        "gpm:\n  zzz: 1",
        ":2: gpm.zzz: unknown key (the keys here are enabled)",
    ),
    "repeated key": ("window: 5s\nwindow: 6s", ":2: window: already set on line 1"),
    "no unit": ("interval: 1", ":1: interval: 1 is not a duration"),
    "bare percentage": ("decode:\n  threshold: 70", ":2: decode.threshold: 70 is ambiguous"),
    "YAML 1.1 boolean": ("gpm: {enabled: no}", "gpm.enabled: expected true or false, found text"),
    "scalar for a list": (
        "engines:\n- url: http://127.0.0.1/\n  gpus: 0",
        ":3: engines[0].gpus: expected a list, found a whole number",
    ),
    "missing key": ("engines:\n\n- gpus: [0]", ":3: engines[0].url: must be given"),
    "unknown role": (
        "gpus:\n- {match: [0], role: decoder}",
        ':2: gpus[0].role: "decoder" is not one of decode, prefill',
    ),
    "unknown level": ("log: {level: loud}", 'log.level: "loud" is not one of'),
    "interval too short": ("interval: 10ms", "interval is 0.01s and must be from 200ms to 30s"),
    "window under interval": ("interval: 20s", "window is 10s and must be from one interval"),
    "section's own check": ("\ndcgm: {refresh: 0s}", ":2: dcgm: refresh must be longer than 0s"),
    "time in words": (
        "workloads:\n- {workload: chat, baseline_since: yesterday}",
        ":2: workloads[0].baseline_since: 'yesterday' is not a time",
    ),
    "not a mapping": ("- 1", "expected a mapping of keys, found a list"),
    "broken YAML": ("web:\n\tlisten: x", ":2: not valid YAML"),
    "control character": ("a: \x00", "not valid YAML"),
    "impossible escape": ('a: "\\UFFFFFFFF"', "not valid YAML"),
    "lone surrogate": ('state_dir: "\\ud800"', ":1: state_dir: holds a character that is not text"),
    "two documents": ("window: 5s\n---\nwindow: 6s", ":3: a second YAML document"),
    "tag": ("window: !!python/name:os.getcwd x", ":1: tags such as"),
    "alias to itself": ("a: &a [*a]", ":1: nested deeper than the limit of 20"),
    "alias bomb": (BOMB, "over 1,048,576 characters, counting aliases"),
    "deep nesting by alias": (
        f"a: &a {'[' * 15}{']' * 15}\nb: {'[' * 15}*a{']' * 15}",
        ":1: nested deeper than the limit of 20",
    ),
    "long text by alias": (
        f"interval: [&a {'x' * 2000}{', *a' * 600}]",
        "over 1,048,576 characters, counting aliases",
    ),
    "long key over many values": (f"? {'k' * 2000}\n: [{'1,' * 600}]", "over 1,048,576 characters"),
    "unknown alias": ("\na: *b", ":2: not valid YAML: found undefined alias 'b'"),
    "deep nesting": ("a: " + "[" * 5000, "nested deeper than the limit of 20"),
}


@pytest.mark.parametrize(("text", "message"), BAD.values(), ids=BAD)
def test_a_bad_config_names_the_file_line_key_and_cause(text, message):
    with pytest.raises(InputError, match=r"^config\.yaml") as refusal:
        parse_config("config.yaml", text)
    assert message in str(refusal.value)


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "{}", "engines:\nweb:\n  # tls: x\n"])
def test_what_is_left_out_keeps_its_default(text):
    assert parse_config("c", text).settings == Settings()


def test_yaml_1_1_surprises_stay_text():
    assert Document("c", "[22:30, no, on, 010, '1', 1e9]").value == [
        *("22:30", "no", "on", "010", "1"),
        1e9,
    ]


def test_anchors_and_merges_work():
    text = """
    engines:
      - &first {url: "http://127.0.0.1:1/", gpus: [0], threshold: 60%}
      - {gpus: [1], <<: *first}
    """
    engines = parse_config("c", text).settings.engines
    assert [(each.gpus, each.threshold) for each in engines] == [((0,), 0.6), ((1,), 0.6)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "c").write_bytes("decode:\r\n  threshold: 55%\r\n".encode(encoding))
    assert read_config(str(tmp_path / "c")).settings.decode.threshold == 0.55


WORDS = st.sampled_from(
    [*Settings.__struct_fields__, "url", "match", "role", "tls", "listen", "model", "threshold"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 10**17) | WORDS | st.sampled_from(["1s", "5%"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(WORDS, VALUES, max_size=3), st.booleans())
def test_plain_yaml_reads_as_pyyaml_wrote_it(value, flow):
    assert Document("c", yaml.safe_dump(value, default_flow_style=flow)).value == value


@given(st.dictionaries(WORDS, VALUES, max_size=2).map(yaml.safe_dump) | st.text(max_size=40))
def test_any_text_gives_settings_or_a_located_error(text):
    try:
        outcome = type(parse_config("c", text).settings)
    except InputError as error:
        outcome = str(error).partition(":")[0]
    assert outcome in (Settings, "c")


def test_a_word_from_a_list_is_taken_in_any_letter_case():
    text = "log: {level: INFO, format: Json}\ngpus: [{match: [0], role: Decode}]"
    assert parse_config("c", text).settings == parse_config("c", text.lower()).settings


def test_null_switches_off_a_setting_that_is_on_by_default():
    text = "kubernetes:\n  pod_resources_socket: null\n  discover_dcgm:\n"
    kubernetes = parse_config("config.yaml", text).settings.kubernetes
    assert (kubernetes.pod_resources_socket, kubernetes.discover_dcgm) == (None, True)


@pytest.mark.parametrize(
    "time",
    ["2026-03-01", "2026-03-01T00:00:00Z", "2026-03-01 00:00 UTC", "'2026-03-01T01:00:00+01:00'"],
)
def test_a_workload_may_have_only_a_latency_target_or_a_baseline(time):
    text = "workloads:\n- {model: a, token_time_target: 40ms}\n- model: b\n  baseline_since: "
    first, second = parse_config("c", text + time).settings.workloads
    assert (first.token_time_target, second.baseline_since) == (0.04, 1_772_323_200)


@pytest.mark.parametrize(
    "text",
    [
        "state_dir: /journal\nwindow: [",
        "state_dir:\n  /journal\nwindw: 5s",
        '{"state_dir": "/journal", "windw": "5s"}',
    ],
    ids=["broken YAML", "on the next line", "JSON"],
)
def test_the_journal_is_found_in_a_config_that_has_a_mistake_elsewhere(tmp_path, text):
    (tmp_path / "c").write_text(text)
    settings, error = lenient_settings(str(tmp_path / "c"))
    assert (settings.state_dir, type(error)) == ("/journal", InputError)

import asyncio
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from gpu_regime.collectors.dcgm.scraper import DcgmReader
from gpu_regime.collectors.metrics_parser import PageError
from gpu_regime.core.gpus import Counters, DcgmSample, GpuKey
from gpu_regime.system.http import Fetcher, FetchError
from tests.standins.dcgm import FIELDS, RELEASES, FakeDcgm
from tests.support.clock import FakeClock
from tests.support.components import recordings

REFRESH = 30


class Scraper:
    def __init__(self, dcgm, fetcher):
        self.dcgm = dcgm
        self.clock = FakeClock()
        self._reader = DcgmReader(fetcher, self.clock)

    async def read(self, after=3):
        self.clock.now += after
        return await self._reader.read(self.dcgm.url, REFRESH, 30)


@pytest.fixture
async def scraper(request):
    fetcher = Fetcher()
    with FakeDcgm(release=getattr(request, "param", "4.8")) as dcgm:
        yield Scraper(dcgm, fetcher)
        await fetcher.close()


@pytest.mark.parametrize("scraper", RELEASES, indirect=True)
async def test_every_counter_is_read_under_either_name(scraper):
    values = {name: (number + 1) / 10 for number, name in enumerate(Counters.__struct_fields__)}
    scraper.dcgm.set("GPU-a", **values)
    assert await scraper.read() == (DcgmSample(GpuKey("GPU-a"), Counters(**values), REFRESH),)


@pytest.mark.parametrize("scraper", RELEASES, indirect=True)
async def test_owners_are_read_from_a_page_without_profiling(scraper):
    scraper.dcgm.set("GPU-a", pods=["chat-0"], used_mib=500)
    with pytest.raises(PageError):
        await scraper.read()
    assert [each.pod for each in scraper._reader.owners["GPU-a"]] == ["chat-0"]


async def test_the_series_with_no_pod_is_the_whole_gpu_wherever_it_stands(scraper):
    series = [("", 0.9), (',pod="a"', 0.1), (',pod="b"', 0.2)]
    for order in itertools.permutations(series):
        lines = (f'DCGM_FI_PROF_DRAM_ACTIVE{{UUID="GPU-a"{pod}}} {value}\n' for pod, value in order)
        scraper.dcgm.page = "".join(lines).encode()
        assert (await scraper.read())[0].counters.dram == 0.9


async def test_mig_instances_are_apart_and_the_copies_for_a_shared_gpus_pods_are_one(scraper):
    scraper.dcgm.set("GPU-a", 0, dram=0.2)
    scraper.dcgm.set("GPU-a", 7, dram=0.3)
    scraper.dcgm.set("GPU-b", pods=["one", "two", "three"], dram=0.4)
    assert [(each.key, each.counters) for each in await scraper.read()] == [
        (("GPU-a", 0), Counters(dram=0.2)),
        (("GPU-a", 7), Counters(dram=0.3)),
        (("GPU-b", None), Counters(dram=0.4)),
    ]


async def test_a_mig_instance_has_its_profile(scraper):
    labels = 'UUID="GPU-a",GPU_I_ID="1",GPU_I_PROFILE="3g.40gb"'
    scraper.dcgm.page = f"DCGM_FI_PROF_DRAM_ACTIVE{{{labels}}} 0.2\n".encode()
    assert (await scraper.read())[0].mig_profile == "3g.40gb"


async def test_blank_and_impossible_values_are_absent(scraper):
    scraper.dcgm.set("GPU-a", graphics=1.0002, dram=2.0**47, tensor=-1, fp32=78, fp16=0)
    scraper.dcgm.set("GPU-c", dram=float("nan"))
    scraper.dcgm.set("GPU-b", dram=2.0**63)
    (sample,) = await scraper.read()
    assert sample.counters == Counters(graphics=1.0, fp16=0.0)


async def test_a_change_is_dated_only_if_we_were_watching(scraper):
    scraper.dcgm.set("GPU-a", dram=0.5)
    assert (await scraper.read())[0].changed_at is None
    assert (await scraper.read())[0].changed_at is None

    scraper.dcgm.set("GPU-a", dram=0.6)
    changed_at = (await scraper.read())[0].changed_at
    assert changed_at == scraper.clock.now
    assert (await scraper.read())[0].changed_at == changed_at

    scraper.dcgm.set("GPU-a", dram=0.7)
    assert (await scraper.read(after=REFRESH))[0].changed_at is None


async def test_a_busy_gpu_whose_values_freeze_is_dropped_until_they_move(scraper):
    scraper.dcgm.set("GPU-frozen", dram=0.78)
    scraper.dcgm.set("GPU-idle", dram=0.000012, graphics=0)
    for period in range(5):
        scraper.dcgm.set("GPU-live", dram=0.5 + period / 100)
        uuids = sorted(each.key.uuid for each in await scraper.read(after=REFRESH))
        assert uuids == ["GPU-frozen"] * (period <= 3) + ["GPU-idle", "GPU-live"]

    scraper.dcgm.set("GPU-frozen", dram=0.780001)
    assert len(await scraper.read()) == 3


async def test_a_page_on_which_nothing_moves_is_down_unless_every_gpu_is_idle(scraper):
    scraper.dcgm.set("GPU-idle", dram=0)
    await scraper.read()
    assert await scraper.read(after=100 * REFRESH)

    scraper.dcgm.set("GPU-frozen", dram=0.78)
    await scraper.read()
    with pytest.raises(PageError, match="have not moved for 3 refresh periods"):
        await scraper.read(after=4 * REFRESH)


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (b'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a"} 99\n', "no DCGM_FI_PROF"),
        (b'DCGM_FI_PROF_DRAM_ACTIVE{UUID="GPU-a"} ERROR - FAILED TO CONVERT\n', "malformed"),
        (b"<html>Sign in</html>", "HTML"),
    ],
)
async def test_a_page_without_usable_counters_says_why(scraper, page, cause):
    scraper.dcgm.page = page
    with pytest.raises(PageError, match=cause):
        await scraper.read()


async def test_an_http_error_is_a_fetch_error(scraper):
    scraper.dcgm.status = 503
    with pytest.raises(FetchError, match="503"):
        await scraper.read()


async def test_a_real_exporters_page_gives_its_eight_idle_gpus(scraper):
    scraper.dcgm.page = (recordings("telemetry") / "h200_idle.dcgm-exporter.prom").read_bytes()
    samples = await scraper.read()
    assert len({each.key for each in samples}) == 8
    for counters in (each.counters for each in samples):
        assert max(counters.sm_active, counters.tensor, counters.dram) < 0.01


LINES = st.builds(
    'DCGM_FI_PROF_{}{{UUID="{}",GPU_I_ID="{}"}} {}'.format,
    st.sampled_from([name[5:] for names in FIELDS.values() for name, _ in names if "PROF" in name]),
    st.text("ab", max_size=1),
    st.text("01-²x", max_size=2) | st.just("9" * 5000),
    st.floats(-1, 2) | st.floats(),
)


@given(st.lists(LINES | st.text(max_size=20), max_size=6))
def test_any_page_gives_ratios_for_distinct_gpus_or_a_page_error(lines):
    class Canned:
        async def get(self, *_):
            return "\n".join(lines).encode()

    try:
        samples = asyncio.run(DcgmReader(Canned(), FakeClock()).read("", REFRESH, 1))
    except PageError:
        return
    assert len({each.key for each in samples}) == len(samples) > 0
    assert all(0 <= (value or 0) <= 1 for each in samples for value in astuple(each.counters))

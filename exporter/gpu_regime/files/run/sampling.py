"""Watches a command's GPUs from a thread, and hands over a summary as it goes."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable

import structlog

from gpu_regime.clock_test.journal import OthersLocks
from gpu_regime.collectors.nvml.diagnosis import DEMO_HINT
from gpu_regime.core.errors import InputError
from gpu_regime.core.loop import Tick, watch
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.recording.format import TickEncoder, header_line
from gpu_regime.files.run.visible_devices import VARIABLE, visible_part
from gpu_regime.files.summary import Summary, summarize
from gpu_regime.server.config.config_file import Configuration
from gpu_regime.server.real_node import LiveNode
from gpu_regime.system.clock import Clock
from gpu_regime.system.output_file import OutputFile

# The longest that we outlive the command, behind a hung driver or a stuck disk.
_STOP_SECONDS = 3.0
# After a short command, the wait to learn whether there was a driver at all.
_FIRST_ANSWER_SECONDS = 1.5
# Drawing a summary costs several samples' time. It may lack this share of the run, or these seconds
# if they are less.
_MOST_STALE_SHARE = 0.01
_MOST_STALE_SECONDS = 10.0


class Sampling:
    def __init__(
        self,
        configuration: Configuration,
        recording: OutputFile | None,
        update: Callable[[Summary, list[str]], None],
    ) -> None:
        self._configuration = configuration
        self._recording = recording
        self._update = update
        self._encoder: TickEncoder | None = None
        self._profiler = Profiler(by_gpu=True)
        self._notes: dict[str, str | None] = {}  # by subject
        self._why_no_sample: str | None = None
        self._sampled = False
        self._heard = False  # whether the driver has answered or failed
        self._summarised_seconds = 0.0
        self._has_summary = threading.Event()
        self._stopped = False
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._watch())
        self._thread = threading.Thread(target=self._run, name="sampling", daemon=True)
        # Standard error is the command's. What matters comes out in the notes.
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
        logging.disable()
        self._thread.start()

    def stop(self, first: Callable[[], None]) -> None:
        """Calls `first` as soon as a summary has been handed over, and then hands over the last."""
        self._stopped = True
        self._has_summary.wait(_FIRST_ANSWER_SECONDS)
        first()
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except Exception as error:  # noqa: BLE001 - whatever it is, it gets a note and no traceback
            self._notes["failure"] = f"sampling failed: {type(error).__name__}: {error}"
        self._summarise()

    def _summarise(self) -> None:
        if self._sampled:
            self._update(summarize(self._profiler), [*filter(None, self._notes.values())])
        elif why := self._notes.get("failure") or self._why_no_sample:
            self._update(Summary(0.0, (), ()), [why])
        self._has_summary.set()

    def _summarise_if_stale(self, _: Tick) -> None:
        seconds = self._profiler.span_seconds
        most_stale = min(_MOST_STALE_SHARE * seconds, _MOST_STALE_SECONDS)
        if self._heard and seconds - self._summarised_seconds >= most_stale:
            self._summarised_seconds = seconds
            self._summarise()

    async def _watch(self) -> None:
        async with self._recording or contextlib.nullcontext():
            node = LiveNode(lambda: self._configuration, Clock())
            try:
                await watch(
                    self._visible(node),
                    self._count,
                    self._save,
                    self._summarise_if_stale,
                    locked=OthersLocks(self._configuration.settings.state_dir).under_test,
                    pipeline=self._profiler.pipeline,
                )
            finally:
                await node.close()

    async def _visible(self, node: LiveNode) -> AsyncIterator[tuple[Observation, Settings]]:
        async for whole, settings in node.observations():
            observation, self._notes["devices"] = visible_part(whole, os.environ)
            nvml = observation.nvml
            faults = [nvml.fault, *nvml.gpu_faults.values()]
            if fault := next(filter(None, faults), None):
                self._why_no_sample = fault.removesuffix(f". {DEMO_HINT}")
                if self._sampled or nvml.samples:
                    self._notes["driver"] = f"some samples are missing: {self._why_no_sample}"
            elif whole.nvml.gpus and not nvml.gpus:
                self._why_no_sample = f"{VARIABLE}={os.environ[VARIABLE]} names no GPU here"
            self._heard = self._heard or bool(fault or whole.nvml.samples)
            if not self._stopped:
                yield observation, settings
            elif self._heard:
                return

    def _count(self, tick: Tick) -> None:
        self._profiler.add_judged(tick.observation, tick.settings)
        self._sampled = self._sampled or bool(tick.observation.nvml.samples)
        for engine in tick.pipeline.engines.values():
            subject = f"engine {engine.id}"
            if engine.up:
                self._notes[subject] = None
            elif self._notes.get(subject, "not seen yet"):
                self._notes[subject] = f"{subject} never answered: {engine.fault or 'no reply'}"

    async def _save(self, tick: Tick) -> None:
        if self._recording is None or "recording" in self._notes:
            return
        try:
            if self._encoder is None:
                self._encoder = TickEncoder()
                await self._recording.write(header_line(tick.settings))
            await self._recording.write(self._encoder.line(tick.observation))
        except InputError as error:
            self._notes["recording"] = f"the recording is cut short: {error}"

"""Watches a command's GPUs, and hands over a summary as it goes."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Callable

import structlog

from gpu_regime.collectors.nvml.diagnosis import DEMO_HINT
from gpu_regime.core.errors import InputError
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.recorder import live_observations
from gpu_regime.files.recording.format import TickEncoder, header_line
from gpu_regime.files.run.visible_devices import VARIABLE, visible_part
from gpu_regime.files.summary import Summary, summarize
from gpu_regime.server.config.config_file import Configuration
from gpu_regime.system.blocking import in_thread
from gpu_regime.system.output_file import OutputFile

# Drawing a summary costs several samples' time. It may lack this share of the run, or these seconds
# if they are less. A new note never waits, as it may be why the command is about to end.
_MOST_STALE_SHARE = 0.01
_MOST_STALE_SECONDS = 10.0


class Sampling:
    def __init__(self, configuration: Configuration, recording: OutputFile | None) -> None:
        self._configuration, self._recording = configuration, recording
        self._encoder, self._header = TickEncoder(), header_line(configuration.settings)
        self._profiler = Profiler()
        self._notes: dict[str, str | None] = {}  # by subject
        self._why_no_sample: str | None = None
        self._sampled = False

    async def run(self, update: Callable[[Summary, list[str]], None], end: threading.Event) -> None:
        # Standard error is the command's. What matters comes out in the notes.
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
        logging.disable()
        watching = asyncio.create_task(self._watch(update))
        ending = asyncio.create_task(in_thread(None, end.wait))
        ending.add_done_callback(lambda _: watching.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await watching

    async def _watch(self, update: Callable[[Summary, list[str]], None]) -> None:
        observations, told, told_seconds = live_observations(self._configuration), None, 0.0
        async with self._recording or contextlib.nullcontext(), contextlib.aclosing(observations):
            async for whole in observations:
                observation, self._notes["devices"] = visible_part(whole, os.environ)
                self._profiler.add(observation, self._configuration.settings)
                self._note_faults(whole, observation)
                await self._save(observation)
                seconds = self._profiler.span_seconds
                most_stale = min(_MOST_STALE_SHARE * seconds, _MOST_STALE_SECONDS)
                notes = [*filter(None, self._notes.values())]
                if notes == told and seconds - told_seconds < most_stale:
                    continue
                told, told_seconds = notes, seconds
                if self._sampled:
                    update(summarize(self._profiler), notes)
                elif self._why_no_sample:
                    update(Summary(), [self._why_no_sample])

    def _note_faults(self, whole: Observation, visible: Observation) -> None:
        nvml = visible.nvml
        self._sampled = self._sampled or bool(nvml.samples)
        if fault := next(filter(None, [nvml.fault, *nvml.gpu_faults.values()]), None):
            self._why_no_sample = fault.removesuffix(f". {DEMO_HINT}")
            if self._sampled:
                self._notes["driver"] = f"some samples are missing: {self._why_no_sample}"
        elif whole.nvml.gpus and not nvml.gpus:
            self._why_no_sample = f"{VARIABLE}={os.environ[VARIABLE]} names no GPU here"
        for engine in self._profiler.pipeline.engines.values():
            subject = f"engine {engine.id}"
            if engine.up:
                self._notes[subject] = None
            elif self._notes.get(subject, "not seen yet"):
                self._notes[subject] = f"{subject} never answered: {engine.fault or 'no reply'}"

    async def _save(self, observation: Observation) -> None:
        if self._recording and "recording" not in self._notes:
            try:
                await self._recording.write(self._header + self._encoder.line(observation))
                self._header = b""
            except InputError as error:
                self._notes["recording"] = f"the recording is cut short: {error}"

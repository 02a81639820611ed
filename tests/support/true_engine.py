"""The simulated engine, with the true figures beside those that it reports."""

from gpu_regime.demo.simulated_engine import SimulatedEngine

TrueEngine = SimulatedEngine

"""Wiring: the adapters, the tick and reloads, on one asyncio loop."""

"""Decode accounting: what an engine did, and what its GPUs' memory did while it decoded.

A rank is one scheduler. A period is the time between two scrapes of it, and an interval the time
between two samples of a GPU. Every period is divided in three:

    period  = idle + busy
    busy    = decode + prefill    from the token gaps, or the whole period if it never ran empty
    prefill = prefill cost x prompt tokens, or the engine's own timing of it

Start at tracker.py. Each tick it steps every engine_watch.py, whose rank.py turns deltas.py into
periods.py. Then work.py cuts those to each interval, and a GPU counts them with dram.py's reading.
No module here knows an engine by name: a reading says when each of its figures moves.
"""

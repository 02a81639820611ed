"""The clock test: when it may run, the experiment, and the journal that undoes it."""

"""The clock test's reasoning: which GPUs may be tested, what was measured, and what it means."""

"""The read-only HTTP surface: metrics, the API document and the status page."""

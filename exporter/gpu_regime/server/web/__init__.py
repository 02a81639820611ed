"""The HTTP server and the node's routes.

They import aiohttp's low-level server by its parts, since `aiohttp.web` as a whole adds 1 MiB.
"""

"""Starts another exporter on loopback, in the peers' own environment: peer.py NAME PORT"""

import functools
import sys

import prometheus_client

name, port = sys.argv[1:]
if name == "nvitop-exporter":
    import nvitop_exporter.cli as nvitop

    # It would find its own address by connecting a socket to a private one.
    nvitop.get_ip_address = lambda: "127.0.0.1"
    sys.argv[1:] = ["--bind-address", "127.0.0.1", "--port", port, "--interval", "1"]
    nvitop.main()
else:
    # It has no option for the address, and would listen on all of them.
    prometheus_client.start_http_server = functools.partial(
        prometheus_client.start_http_server, addr="127.0.0.1"
    )
    from nvsonar.cli import app

    app(["exporter", "--port", port, "--interval", "1"])

"""gpu-regime status"""

import click

from gpu_regime.cli.options import config_option


@click.command()
@click.option(
    "--url",
    metavar="URL",
    help="The daemon's address. Without it, the daemon on this node, as its config describes it.",
)
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print the API's document instead.")
@click.option(
    "--gpu",
    "selectors",
    metavar="INDEX|UUID",
    multiple=True,
    help="Show only this GPU, and all about it. May be repeated.",
)
@config_option
@click.option("--ca-file", metavar="FILE", help="The CA of the daemon's certificate.")
@click.option("--cert-file", metavar="FILE", help="A client certificate, if the daemon wants one.")
@click.option("--key-file", metavar="FILE", help="Its key, unless that is in the same file.")
def command(
    url: str | None,
    watch: bool,
    as_json: bool,
    selectors: tuple[str, ...],
    config_path: str | None,
    ca_file: str | None,
    cert_file: str | None,
    key_file: str | None,
) -> None:
    """Show what a running exporter makes of each GPU."""
    from gpu_regime.core.engines import ClientTls
    from gpu_regime.status import client, output

    if key_file and not cert_file:
        raise click.UsageError("--key-file needs --cert-file")
    tls = ClientTls(ca_file, cert_file, key_file)
    if url is None:
        daemon = client.on_this_node(client.web_settings(config_path), tls)
    else:
        daemon = client.at_url(url, tls)
    show = output.show_json if as_json else output.show_text
    show(daemon, selectors, watch=watch)

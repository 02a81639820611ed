"""Prints the rules for one job or cluster: python -m deploy.rules --job gpus > rules.yaml"""

from pathlib import Path

import click
import yaml

from deploy.rules.narrowing import narrow


@click.command()
@click.option("--job", default="", metavar="REGEX", help="Read only series with this job label.")
@click.option("--cluster", default="", metavar="REGEX", help="Likewise for the cluster label.")
def main(job: str, cluster: str) -> None:
    rules = yaml.safe_load(Path(__file__).with_name("gpu-regime.rules.yaml").read_text())
    narrow(rules, job, cluster)
    click.echo(yaml.safe_dump(rules, sort_keys=False), nl=False)


main()

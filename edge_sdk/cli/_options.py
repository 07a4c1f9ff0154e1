"""Options that several commands share."""

import click

no_payloads = click.option(
    "--no-payloads",
    is_flag=True,
    help="Read only headers and flow records: no names, and nothing that devices announce.",
)

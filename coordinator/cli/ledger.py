"""`fedward ledger`: export and verify the ledger."""

from pathlib import Path

import click

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.group("ledger")
def command() -> None:
    """Export and verify the coordinator's ledger."""


@command.command()
@click.argument("database", type=_FILE)
@click.option("--out", type=_FILE, help="The file to write.  [default: standard output]")
def export(database: Path, out: Path | None) -> None:
    """Write the ledger in a coordinator's DATABASE as JSON lines, even while it runs."""
    from coordinator.store import ledger_audit

    if out and out.exists() and database.exists() and out.samefile(database):
        raise click.UsageError("--out is the database itself")
    lines = ledger_audit.export(database)
    heading = next(lines)  # so that a wrong database leaves `out` as it was
    with click.open_file(str(out or "-"), "wb") as file:
        file.write(heading)
        file.writelines(lines)


@command.command()
@click.argument("export", type=_FILE)
@click.option(
    "--authority",
    type=click.Path(path_type=Path),
    default=Path("keys/authority/authority.pub"),
    help="The authority's public key.",
)
@click.option(
    "--checkpoint",
    "checkpoints",
    type=_FILE,
    multiple=True,
    help="A checkpoint that a gateway holds. Repeat it for each gateway.",
)
def verify(export: Path, authority: Path, checkpoints: tuple[Path, ...]) -> None:
    """Check an EXPORT offline, and name its first bad entry."""
    from coordinator.store import ledger_audit
    from edge_sdk.service.key_files import load_authority_key

    held = {path: ledger_audit.read_checkpoints(path) for path in checkpoints}
    audit = ledger_audit.verify(export, load_authority_key(authority), held)
    for path in checkpoints:
        audit.check_pinned_keys(path)
    kinds = ", ".join(f"{kind} {count:,}" for kind, count in audit.entries.items())
    fleet, size = audit.signer.fleet, audit.entries.total()
    click.echo(f"The ledger of {fleet} verifies: {size:,} entries ({kinds}).")
    if held:
        click.echo(f"It is consistent with the checkpoints given: {len(held):,}.")
    else:
        click.echo("Only a gateway's --checkpoint can expose a fork or a missing end.", err=True)

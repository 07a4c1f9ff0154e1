"""`fedward fleet`: create a fleet, and manage its certificates."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, cast

import click

if TYPE_CHECKING:
    from coordinator.pki.enrolment import CertificateAuthority
    from edge_sdk.service.key_files import Sharing

_KEYS = Path("keys")
_FOLDER = click.Path(file_okay=False, path_type=Path)
_PORT = click.IntRange(1, 65535)
_SHARING = click.Choice(["counts", "pseudonymous", "full"], case_sensitive=False)
_SHARING_HELP = """\
What may the fleet's coordinator see of this site?
  counts        only sums over many sites; incidents stay here
  pseudonymous  incidents too, with tokens in place of addresses and names
  full          incidents as they are"""

_authority_option = click.option(
    "--authority", type=_FOLDER, default=_KEYS / "authority", help="The authority's folder."
)
_coordinator_option = click.option(
    "--coordinator",
    type=_FOLDER,
    default=_KEYS / "coordinator",
    help="The coordinator's key folder, if it is on this machine.",
)
_request_option = click.option(
    "--request",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Certify this request, from `fleet request coordinator`, instead of making its keys here.",
)


@click.group("fleet")
def command() -> None:
    """Create a fleet; enrol and revoke its gateways."""


@command.command()
@click.argument("name")
@_authority_option
@_coordinator_option
@_request_option
def create(name: str, authority: Path, coordinator: Path, request: Path | None) -> None:
    """Create the fleet NAME: its authority, and its coordinator's certificate."""
    from coordinator.pki.enrolment import CertificateAuthority, fingerprint

    ca = CertificateAuthority.create(name, authority)
    _open_epoch(ca, coordinator, request)
    click.echo(f"Authority of {name}: {authority} (key {fingerprint(ca.authority.public_key)})")
    _hint(f"Back up {authority}, and keep it off the coordinator's host: it can add gateways.")


@command.command("request")
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--out", type=_FOLDER, help="The key folder.  [default: keys/NAME]")
@click.option(
    "--share",
    type=_SHARING,
    help="What the coordinator may see of the site.  [default: ask on a terminal, else counts]",
)
def request_(names: tuple[str, ...], out: Path | None, share: "Sharing | None") -> None:
    """On a gateway: make its keys, and a request to be certified as NAME."""
    from coordinator.pki.enrolment import fingerprint, write_request
    from edge_sdk.service.key_files import SHARING, SharingFile, load_sharing, write

    if out and len(names) > 1:
        raise click.UsageError("--out is one gateway's folder: give one NAME")
    folders = {name: out or _KEYS / name for name in names}
    undecided = {name for name, folder in folders.items() if not (folder / SHARING).exists()}
    answer: Sharing | None = None
    if undecided and not share and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        _hint(_SHARING_HELP)
        answer = cast("Sharing", click.prompt("Share", "counts", type=_SHARING, err=True))
    for name, folder in folders.items():
        path, request = write_request(name, folder)
        if chosen := share or (answer if name in undecided else None):
            write(folder / SHARING, SharingFile(chosen))
        click.echo(f"Request of {name}: {path} (key {fingerprint(request.sign_key)})")
    levels = " or ".join(sorted({load_sharing(folder) for folder in folders.values()}))
    _hint(f"What is shared with the fleet: {levels}. To change that, repeat this with --share.")
    _hint("Take only the .request file to the authority.")


@command.command()
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH..."
)
@click.option("--replace", is_flag=True, help="Revoke any earlier key of the same name.")
@_authority_option
@_coordinator_option
def certify(paths: tuple[Path, ...], replace: bool, authority: Path, coordinator: Path) -> None:
    """Certify gateways. Each PATH is a request, or a folder with requests anywhere under it."""
    from coordinator.pki.enrolment import fingerprint, read_requests

    ca = _load(authority)
    before = ca.authority.revocations
    requests = read_requests(paths, ca.authority)
    for path, issued in ca.certify(requests, "gateway", replace=replace).items():
        click.echo(f"Certificate of {issued.name}: {path} (key {fingerprint(issued.sign_key)})")
    _hint("Each .certificate file belongs in its gateway's key folder.")
    if ca.authority.revocations != before:
        _publish_revocations(ca, coordinator)
    _remind_of_broker(ca)


@command.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@_authority_option
@_coordinator_option
def revoke(names: tuple[str, ...], authority: Path, coordinator: Path) -> None:
    """Revoke gateways' keys permanently. With new keys they can enrol again."""
    ca = _load(authority)
    ca.revoke(names)
    click.echo(f"Revoked: {', '.join(names)}")
    _publish_revocations(ca, coordinator)
    if "coordinator" in names:
        _hint("A coordinator can withhold that list: copy it to every gateway's key folder too.")
    _remind_of_broker(ca)


@command.command()
@_authority_option
@_coordinator_option
@_request_option
def epoch(authority: Path, coordinator: Path, request: Path | None) -> None:
    """Give the coordinator a new key, and revoke the old. Needed after a restore from backup."""
    ca = _load(authority)
    _open_epoch(ca, coordinator, request)
    _remind_of_broker(ca)
    _hint("Restart the coordinator. Gateways follow the new epoch by themselves.")


@command.command("list")
@_authority_option
def list_(authority: Path) -> None:
    """List every certificate that the authority has issued."""
    from coordinator.pki.enrolment import fingerprint

    ca = _load(authority)
    issued, active = ca.authority.issued, ca.active()
    width = max(len(each.name) for each in issued)
    click.echo(f"{'name':<{width}}  {'key':<29}  state")
    for each in issued:
        state = "certified" if active.get(each.name) == each else "revoked"
        epoch = f", epoch {each.epoch}" if each.role == "coordinator" else ""
        click.echo(f"{each.name:<{width}}  {fingerprint(each.sign_key)}  {state}{epoch}")


@command.command()
@click.argument("hosts", nargs=-1, required=True, metavar="HOST...")
@click.option("--out", type=_FOLDER, default=Path("broker"), help="Where to write.")
@click.option("--listen", default="127.0.0.1", help="The broker's address; 0.0.0.0 for all.")
@click.option("--port", type=_PORT, default=8883)
@click.option("--websocket-port", type=_PORT, help="Also serve wss://, as on port 443.")
@_authority_option
def mosquitto(
    hosts: tuple[str, ...],
    out: Path,
    listen: str,
    port: int,
    websocket_port: int | None,
    authority: Path,
) -> None:
    """Configure mosquitto with TLS and ACLs, for a fleet that reaches it as HOST.

    Run it again after you certify, revoke or begin an epoch, and reload the broker.
    """
    from coordinator.pki.mosquitto import configure
    from edge_sdk.mqtt.broker import Address
    from edge_sdk.service.key_files import BROKER_CA

    ca = _load(authority)
    path = configure(ca, out, hosts, listen=listen, port=port, websocket_port=websocket_port)
    click.echo(f"Configuration: {path}")
    _hint(f"Copy {out / BROKER_CA} to every key folder, and use {Address('mqtts', hosts[0], port)}")


def _load(folder: Path) -> "CertificateAuthority":
    from coordinator.pki.enrolment import CertificateAuthority

    return CertificateAuthority.load(folder)


def _open_epoch(ca: "CertificateAuthority", coordinator: Path, request: Path | None) -> None:
    from coordinator.pki.enrolment import RequestFile
    from edge_sdk.errors import InputError
    from edge_sdk.service.key_files import read

    if request is None:
        click.echo(
            f"Keys of the coordinator, epoch {ca.open_epoch(coordinator).epoch}: {coordinator}"
        )
        return
    request_file = read(request, RequestFile)
    if request_file.request.name != "coordinator":
        raise InputError(
            f"{request}: is from {request_file.request.name}, not from the coordinator"
        )
    if any(each.sign_key == request_file.request.sign_key for each in ca.authority.issued):
        raise InputError(f"{request}: a new epoch needs new keys: make a request in a new folder")
    for path, issued in ca.certify({request: request_file}, "coordinator", replace=True).items():
        click.echo(f"Certificate of the coordinator, epoch {issued.epoch}: {path}")


def _publish_revocations(ca: "CertificateAuthority", coordinator: Path) -> None:
    from edge_sdk.service.key_files import REVOCATIONS, load_authority_key

    is_local = (coordinator / "coordinator.certificate").exists()
    if is_local and load_authority_key(coordinator) == ca.authority.public_key:
        _hint(f"The coordinator has the new list: {ca.write_revocations(coordinator)}")
    else:
        _hint(f"Copy {ca.folder / REVOCATIONS} to the coordinator's key folder.")


def _remind_of_broker(ca: "CertificateAuthority") -> None:
    from edge_sdk.service.key_files import BROKER_CA

    if (ca.folder / BROKER_CA).exists():
        _hint("The broker's logins have changed: repeat `fedward fleet mosquitto`, and reload it.")


def _hint(text: str) -> None:
    click.echo(text, err=True)

"""`fedward fleet`: create a fleet, and manage its certificates."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge_sdk.cli._sharing import ask_sharing, device_types_option, share_option

if TYPE_CHECKING:
    from coordinator.pki.enrolment import CertificateAuthority
    from edge_sdk.service.key_files import Sharing

_KEYS = Path("keys")
_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)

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
    type=_FILE,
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
    from coordinator.pki.enrolment import CertificateAuthority

    ca = CertificateAuthority.create(name, authority)
    _open_epoch(ca, coordinator, request)
    click.echo(f"Authority of {name}: {authority} (key {_fingerprint(ca.authority.public_key)})")
    _hint(f"Back up {authority}, and keep it off the coordinator's host: it can add gateways.")


@command.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--broker", metavar="URL", help="[default: the one from `fleet mosquitto`]")
@click.option("--ca", "ca_file", type=_FILE, help="The CA of a broker that was configured by hand.")
@click.option("--days", type=click.FloatRange(0, 3650, min_open=True), default=7, help="To join.")
@click.option("--out", type=_FOLDER, default=Path(), help="Where to write.")
@click.option("--replace", is_flag=True, help="Revoke any earlier key or invite of the same name.")
@_authority_option
@_coordinator_option
def invite(
    names: tuple[str, ...],
    broker: str | None,
    ca_file: Path | None,
    days: float,
    out: Path,
    replace: bool,
    authority: Path,
    coordinator: Path,
) -> None:
    """Write NAME.invite for each gateway: the one file that `fedward gateway join` needs."""
    from coordinator.pki.invites import write_invites

    ca = _load(authority)
    before = ca.authority.revocations
    written = write_invites(ca, names, out, url=broker, ca_file=ca_file, days=days, replace=replace)
    for path, issued in written.items():
        click.echo(f"Invite of {issued.name}: {path} (expires {issued.expiry})")
    _hint("Each is a secret. Move it to its device, and run `fedward gateway join` there.")
    if ca.authority.revocations != before:
        _publish_revocations(ca, coordinator)
    _update_broker(ca)


@command.command()
@click.argument("export", type=_FILE, required=False, metavar="EXPORT")
@_authority_option
@_coordinator_option
def confirm(export: Path | None, authority: Path, coordinator: Path) -> None:
    """Confirm the gateways that have joined, from an EXPORT of the ledger.

    They get the key that groups incidents across sites. Invites that expired unused are revoked.
    """
    from coordinator.store import ledger_audit
    from edge_sdk.errors import InputError
    from edge_sdk.trust.identity import COORDINATOR, Certificate

    if not export:
        raise click.UsageError(
            "Give an export of the ledger. On the coordinator, make one with `fedward ledger export"
            " state/coordinator/coordinator.db --out ledger.jsonl`."
        )
    ca = _load(authority)
    audit = ledger_audit.verify(export, ca.authority.public_key, {})
    current = ca.active().get(COORDINATOR)
    if not isinstance(current, Certificate) or audit.signer != current:
        raise InputError(f"{export}: its coordinator's key is revoked: export the current ledger")
    confirmed, expired = ca.confirm(audit.gateways.values(), audit.time)
    click.echo(f"Confirmed: {', '.join(confirmed) or 'none'}")
    click.echo(f"Expired unused, and revoked: {', '.join(expired) or 'none'}")
    if _is_local(ca, coordinator):
        _hint(f"The coordinator has the result: {ca.write_certificate(coordinator, current)}")
    else:
        _hint(f"Copy {ca.write_certificate(ca.folder, current)} to the coordinator's key folder.")
    if expired:
        _update_broker(ca)


@command.command("request")
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--out", type=_FOLDER, help="The key folder.  [default: keys/NAME]")
@share_option
@device_types_option
def request_(
    names: tuple[str, ...], out: Path | None, share: "Sharing | None", device_types: bool | None
) -> None:
    """On a gateway: make its keys, and a request to be certified as NAME."""
    from coordinator.pki.enrolment import write_request
    from edge_sdk.service.key_files import SHARING, load_sharing, save_sharing

    if out and len(names) > 1:
        raise click.UsageError("--out is one gateway's folder: give one NAME")
    folders = {name: out or _KEYS / name for name in names}
    gateways = {name: folder for name, folder in folders.items() if name != "coordinator"}
    undecided = {name for name, folder in gateways.items() if not (folder / SHARING).exists()}
    given = share, device_types
    answered = ask_sharing(device_types) if undecided and not share else given
    for name, folder in folders.items():
        path, request = write_request(name, folder)
        save_sharing(folder, *(answered if name in undecided else given))
        click.echo(f"Request of {name}: {path} (key {_fingerprint(request.sign_key)})")
    if levels := " or ".join(sorted({load_sharing(folder) for folder in gateways.values()})):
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
    from coordinator.pki.enrolment import read_requests

    ca = _load(authority)
    before = ca.authority.revocations
    requests = read_requests(paths, ca.authority)
    for path, issued in ca.certify(requests, "gateway", replace=replace).items():
        click.echo(f"Certificate of {issued.name}: {path} (key {_fingerprint(issued.sign_key)})")
    _hint("Each .certificate file belongs in its gateway's key folder.")
    if ca.authority.revocations != before:
        _publish_revocations(ca, coordinator)
    _update_broker(ca)


@command.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@_authority_option
@_coordinator_option
def revoke(names: tuple[str, ...], authority: Path, coordinator: Path) -> None:
    """Revoke gateways' keys or invites permanently. With new ones they can enrol again."""
    ca = _load(authority)
    ca.revoke(names)
    click.echo(f"Revoked: {', '.join(names)}")
    _publish_revocations(ca, coordinator)
    if "coordinator" in names:
        _hint("A coordinator can withhold that list: copy it to every gateway's key folder too.")
    _update_broker(ca)


@command.command()
@_authority_option
@_coordinator_option
@_request_option
def epoch(authority: Path, coordinator: Path, request: Path | None) -> None:
    """Give the coordinator a new key, and revoke the old. Needed after a restore from backup."""
    ca = _load(authority)
    _open_epoch(ca, coordinator, request)
    _update_broker(ca)
    _hint("Restart the coordinator. Gateways follow the new epoch by themselves.")


@command.command("list")
@_authority_option
def list_(authority: Path) -> None:
    """List every certificate and invite that the authority has issued."""
    ca = _load(authority)
    rows = []
    for each in ca.authority.issued:
        state = "revoked" if ca.authority.is_revoked(each) else "certified"
        epoch = f", epoch {each.epoch}" if each.role == "coordinator" else ""
        rows.append((each.name, _fingerprint(each.sign_key), state + epoch))
    for invite in ca.authority.invites:
        key, state = "", f"invited until {invite.expiry}"
        if confirmation := ca.confirmations.get(invite.fingerprint):
            key, state = _fingerprint(confirmation.certificate.sign_key), "joined"
        rows.append((invite.name, key, "revoked" if ca.authority.is_revoked(invite) else state))
    width = max(len(name) for name, _, _ in rows)
    for name, key, state in [("name", "key", "state"), *rows]:
        click.echo(f"{name:<{width}}  {key:<29}  {state}")


@command.command()
@click.argument("hosts", nargs=-1, metavar="[HOST]...")
@click.option("--out", type=_FOLDER, help="Where to write.  [default: broker]")
@click.option("--listen", help="The broker's address; 0.0.0.0 for all.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(1, 65535), help="[default: 8883]")
@click.option(
    "--websocket-port", type=click.IntRange(0, 65535), help="Also serve wss://; 0 stops that."
)
@_authority_option
def mosquitto(
    hosts: tuple[str, ...], out: Path | None, authority: Path, **listener: object
) -> None:
    """Configure mosquitto with TLS and ACLs, for a fleet that reaches it as HOST.

    The hosts and options are remembered, so a later run needs only those that change.
    """
    from msgspec.structs import replace

    from coordinator.pki.mosquitto import configure, stored_options
    from edge_sdk.service.key_files import BROKER_CA

    ca = _load(authority)
    given = {"hosts": hosts or None, "out": out and str(out), **listener}
    changes = {key: value for key, value in given.items() if value is not None}
    options = replace(stored_options(ca, out), **changes)
    path = configure(ca, options)
    click.echo(f"Configuration: {path} (listens on {options.listen}, port {options.port})")
    _hint(f"Copy {path.with_name(BROKER_CA)} to every key folder, and use {options.url}")
    _hint("Invites already carry both.")


def _load(folder: Path) -> "CertificateAuthority":
    from coordinator.pki.enrolment import CertificateAuthority

    return CertificateAuthority.load(folder)


def _fingerprint(key: bytes) -> str:
    from edge_sdk.trust.identity import readable_fingerprint

    return readable_fingerprint(key)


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
    _hint("The certificate belongs in the key folder in which the request was made.")


def _is_local(ca: "CertificateAuthority", coordinator: Path) -> bool:
    """Whether this folder holds the keys of the fleet's current coordinator."""
    from edge_sdk.service.key_files import PRIVATE_KEY, CertificateFile, read

    path = coordinator / "coordinator.certificate"
    if not (path.exists() and (coordinator / PRIVATE_KEY).exists()):
        return False
    latest = [each for each in ca.authority.issued if each.role == "coordinator"][-1]
    return read(path, CertificateFile).certificate == latest


def _publish_revocations(ca: "CertificateAuthority", coordinator: Path) -> None:
    from edge_sdk.service.key_files import REVOCATIONS

    if _is_local(ca, coordinator):
        _hint(f"The coordinator has the new list: {ca.write_revocations(coordinator)}")
    else:
        _hint(f"Copy {ca.folder / REVOCATIONS} to the coordinator's key folder.")


def _update_broker(ca: "CertificateAuthority") -> None:
    from coordinator.pki.mosquitto import stored_options, write_logins
    from edge_sdk.service.key_files import BROKER_CA

    options = stored_options(ca)
    if options.hosts and Path(options.out, "server.key").exists():
        path = write_logins(ca, Path(options.out))
        _hint(f"The logins in {path} have changed: copy it to the broker, and reload mosquitto.")
    elif (ca.folder / BROKER_CA).exists():
        _hint("The broker's logins have changed: repeat `fedward fleet mosquitto`, and reload it.")


def _hint(text: str) -> None:
    click.echo(text, err=True)

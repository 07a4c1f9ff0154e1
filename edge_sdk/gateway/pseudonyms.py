"""Replaces a site's addresses and names in shared incidents with keyed tokens."""

from collections.abc import Callable
from hashlib import blake2b
from ipaddress import IPv6Address, ip_address, ip_network

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from edge_sdk.detect.reasons import Reason
from edge_sdk.flows.flow import Flow
from edge_sdk.incidents.devices import as_network
from edge_sdk.incidents.events import LISTED, Example, Incident
from edge_sdk.incidents.inventory import SharedDevice
from edge_sdk.incidents.scope import AnswerScope
from edge_sdk.incidents.wording import sentence

# Sinks and SIEMs need an address where one belongs. RFC 6666 keeps 100::/64 off every network.
_DISCARDED = IPv6Address("100::").packed[:8]


class Pseudonyms:
    """A token is the same for as long as the gateway keeps its keys, and at no other gateway.

    Args:
        secret: The gateway's own.
        fleet_secret: Returns the secret that gateways share and the coordinator lacks. It is
            empty until a gateway that joined by invite is confirmed.
    """

    def __init__(self, secret: bytes, fleet_secret: Callable[[], bytes]) -> None:
        self._secret, self._fleet_secret = secret, fleet_secret
        self._box = SecretBox(_token(secret, "handles", "", SecretBox.KEY_SIZE))

    def pseudonymise(self, incident: Incident) -> Incident:
        """Built field by field, so that a field added later is not shared by oversight."""
        examples = list(map(self._example, incident.examples))
        addresses, top = [*incident.sources, *incident.addresses], examples[0].top
        return Incident(
            id=self.alias(incident.id),
            state=incident.state,
            action=incident.action,
            class_=incident.class_,
            classes=incident.classes,
            severity=incident.severity,
            host=self._device(incident.host, addresses),
            sources=list(map(self._address, incident.sources)),
            peers=list(map(self._address, incident.peers)),
            ports=incident.ports,
            first=incident.first,
            last=incident.last,
            flows=incident.flows,
            p=incident.p,
            cost=incident.cost,
            novel=incident.novel,
            reason=sentence(top, incident.novel) if top else "The details stay at the site.",
            examples=examples,
            kind=incident.kind,
            devices=[self._device(device, addresses) for device in incident.devices],
            addresses=list(map(self._address, incident.addresses)),
            names=list(map(self._domain, incident.names)),
            unknown_source=incident.unknown_source,
            scope=incident.scope and self._scope(incident.scope),
        )

    def pseudonymise_device(self, device: SharedDevice) -> SharedDevice:
        """Built field by field, with the same tokens as the site's incidents."""
        talks_to = []
        for peer, _, service in (words.rpartition(" ") for words in device.talks_to):
            talks_to.append(
                f"{(self._address if as_network(peer) else self._domain)(peer)} {service}"
            )
        labels = list(map(self._name, device.labels))
        return SharedDevice(
            mac=self._mac(device.mac),
            addresses=list(map(self._address, device.addresses)),
            name=next(iter(labels), ""),
            type=device.type and f"type-{self._token('type', device.type).hex()}",
            first_seen=device.first_seen,
            last_seen=device.last_seen,
            talks_to=sorted(talks_to),
            findings=["the details stay at the site"] if device.findings else [],
            general_purpose=device.general_purpose,
            state=device.state,
            labels=labels,
            peers=device.peers,
        )

    def device_key(self, identity: str) -> bytes:
        return self._token("device", identity, 8)

    def alias(self, id_: str) -> str:
        """An id is a hash of addresses and a time, which could be searched for."""
        return self._token("incident", id_).hex()

    def destination(self, incident: Incident) -> str:
        """A label for the peers, equal at every gateway that talks to the same network."""
        peers = list(map(ip_address, incident.peers))
        public = [peer for peer in peers if peer.is_global and not peer.is_multicast]
        local = "the local network and " if len(public) < len(peers) else ""
        if len(peers) >= LISTED:
            return f"{local}many outside hosts" if public else "many local hosts"
        if not public:
            return "the local network"
        outside = sorted(
            {str(ip_network((it, 24 if it.version == 4 else 48), strict=False)) for it in public}
        )
        # With its own key, different networks still stay apart, but match no other site's.
        key = self._fleet_secret() or self._secret
        return f"{local}outside network " + _token(key, "peers", str(outside), 4).hex()

    def handle(self, id_: str) -> bytes:
        return bytes(self._box.encrypt(id_.encode()))

    def id_of(self, handle: bytes) -> str | None:
        """None unless this gateway made the handle, so only what it shared can be answered."""
        try:
            return self._box.decrypt(handle).decode()
        except CryptoError:
            return None

    def _scope(self, scope: AnswerScope) -> AnswerScope:
        def hidden(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(self._address(it) if as_network(it) else self._name(it) for it in names)

        return AnswerScope(
            hosts=hidden(scope.hosts),
            peers=hidden(scope.peers),
            networks=tuple(f"network-{self._token('network', it).hex()}" for it in scope.networks),
            ports=scope.ports,
            classes=scope.classes,
            flows=scope.flows,
            bytes=scope.bytes,
            events=tuple(f"event-{self._token('event', it).hex()}" for it in scope.events),
        )

    def _example(self, example: Example) -> Example:
        flow = example.flow
        hidden = Flow(
            flow.ts,
            flow.duration,
            flow.proto,
            self._address(flow.src_ip),
            flow.src_port,
            self._address(flow.dst_ip),
            flow.dst_port,
            flow.src_packets,
            flow.dst_packets,
            flow.src_bytes,
            flow.dst_bytes,
            src_mac=self._mac(flow.src_mac),
            dst_mac=self._mac(flow.dst_mac),
            dst_name=self._domain(flow.dst_name),
            named_by=flow.named_by,
            query=self._domain(flow.query),
            ended=flow.ended,
        )
        top = list(map(self._reason, example.top))
        return Example(hidden, example.p, top, example.faithfulness)

    def _reason(self, reason: Reason) -> Reason:
        value, usual = reason.value, reason.usual
        if reason.feature != "proto":
            value, usual = self._text(value), self._text(usual)
        return Reason(reason.feature, value, usual, reason.contribution)

    def _device(self, device: str, addresses: list[str]) -> str:
        return self._address(device) if device in addresses else device and self._name(device)

    def _domain(self, name: str | None) -> str:
        """RFC 2606 keeps .invalid out of the DNS."""
        return f"{self._token('domain', name).hex()}.invalid" if name else ""

    def _mac(self, mac: str | None) -> str:
        """Locally administered, so that it names no maker."""
        return (b"\x02" + self._token("mac", mac, 5)).hex(":") if mac else ""

    def _text(self, value: float | str | None) -> float | str | None:
        return self._name(value) if isinstance(value, str) else value

    def _name(self, name: str) -> str:
        return "device-" + self._token("name", name).hex()

    def _address(self, address: str) -> str:
        return str(IPv6Address(_DISCARDED + self._token("address", address, 8)))

    def _token(self, purpose: str, text: str, size: int = 6) -> bytes:
        return _token(self._secret, purpose, text, size)


def _token(key: bytes, purpose: str, text: str, size: int) -> bytes:
    return blake2b(text.encode(), digest_size=size, key=key, person=purpose.encode()).digest()

"""What the protocol's server needs of the stores, which it may not import."""

from collections.abc import Sequence
from typing import Protocol

from edge_sdk.protocol.messages import CaseAnswer, EntryOffer, IncidentReport, Receipt, SettingsPart
from edge_sdk.protocol.partners import Partners
from edge_sdk.trust.bundle_file import ReleaseId
from edge_sdk.trust.identity import Certificate, Identity, JoinConfirmation, Revocations, Trust
from edge_sdk.trust.merkle import Checkpoint
from edge_sdk.trust.refusal import RefusedError


class LedgerProofs(Protocol):
    """The part of `Ledger` that is held in memory."""

    head: Checkpoint

    def inclusion_proof(self, position: int, size: int) -> tuple[bytes, ...]: ...
    def proof_between(self, one_size: int, other_size: int) -> tuple[bytes, ...]: ...


class RegistryPort(Protocol):
    """Part of `Registry`. Only `revoke` and `publish` store anything, and raise if they cannot."""

    identity: Identity
    trust: Trust
    gateways: dict[str, Certificate]
    confirmations: dict[str, JoinConfirmation]
    partners: dict[str, Partners]
    last_release: ReleaseId
    last_enrolment: tuple[bytes, int]

    @property
    def ledger(self) -> LedgerProofs: ...
    def is_new(self, certificate: Certificate) -> bool: ...
    def revoke(self, revocations: Revocations) -> bool: ...
    def publish(self, bundle: bytes, to: Sequence[str] | None) -> None: ...
    def meant_for(self, name: str) -> ReleaseId: ...
    def release(self, release: ReleaseId) -> tuple[bytes, bytes, int]: ...
    def terms_after(self, position: int, size: int) -> EntryOffer | None: ...
    def settings_after(self, position: int | None, size: int) -> EntryOffer | None: ...
    def settings_part(self, position: int | None, offset: int | None) -> SettingsPart | None: ...


class ReviewPort(Protocol):
    """Part of `Cases`. The server's caller files the reports."""

    def take_gateways_to_notify(self) -> set[str]: ...
    def answers_for(self, gateway: str, *, count: int) -> tuple[CaseAnswer, ...]: ...
    def file_report(
        self, gateway: str, report: IncidentReport
    ) -> tuple[Receipt, list[RefusedError]]: ...

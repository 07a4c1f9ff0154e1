"""The API's routes for the settings of the whole fleet."""

from typing import Any

from msgspec import json

from coordinator.releases.fleet_settings import (
    MAX_REQUEST_BYTES,
    SettingsRequest,
    describe,
    prepare,
)
from coordinator.service import Service
from coordinator.web.api_routes import NoArguments, get, post
from edge_sdk.protocol.messages import SETTINGS_ID_DIGITS, SettingsEntry


@get("/api/settings", NoArguments, "viewer")
def _settings(service: Service, _: NoArguments) -> object:
    return _published(service)


def _published(service: Service) -> dict[str, Any] | None:
    if not (published := service.rounds.registry.settings):
        return None
    entry = json.decode(published.entry, type=SettingsEntry)
    id_, gateways = entry.sha256[:SETTINGS_ID_DIGITS], service.rounds.gateways()
    reports = {name: it.status for name, it in sorted(gateways.items()) if not it.revoked}
    return {
        "id": id_,
        "entry": entry,
        "settings": describe(published.content),
        "declined": {n: it.settings_declined for n, it in reports.items() if it.settings == id_},
        "lacking": [name for name, it in reports.items() if it.settings != id_],
    }


@post("/api/settings", SettingsRequest, "operator", max_bytes=MAX_REQUEST_BYTES)
def _publish(service: Service, request: SettingsRequest, by: str) -> dict[str, Any]:
    content, warnings = prepare(request)
    service.rounds.registry.set_settings(content, by=by)
    return {**(_published(service) or {}), "warnings": warnings}

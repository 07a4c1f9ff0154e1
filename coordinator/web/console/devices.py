"""The fleet's inventory, and the page of one device."""

from typing import Any

from aiohttp import web
from msgspec import Struct
from msgspec.structs import astuple, replace

from coordinator.service import Service
from coordinator.store.inventories import DeviceFilter, FleetDevice
from coordinator.web.console.rendering import PAGE_ROWS, download, page_of
from edge_sdk.incidents.inventory import InventoryEntry
from edge_sdk.text import spreadsheet

_HEADER = ("gateway", *InventoryEntry.__struct_fields__)


class DevicesQuery(DeviceFilter):
    page: int = 1
    csv: bool = False


class DeviceQuery(Struct):
    gateway: str
    key: str


def show(service: Service, view: DevicesQuery) -> dict[str, Any] | web.Response:
    inventories = service.inventories
    if view.csv:
        return download("devices.csv", spreadsheet(_HEADER, map(_row, inventories.find(view))))
    count, devices = inventories.page(view, PAGE_ROWS, view.page)
    return {"page": page_of(count, view.page), "devices": devices, "sites": inventories.sites()}


def _row(it: FleetDevice) -> list[object]:
    device = replace(it.device, last_seen=it.device.last_seen or it.updated)
    return [it.gateway, *astuple(device)][: len(_HEADER)]


def show_device(service: Service, view: DeviceQuery) -> dict[str, Any]:
    it = service.inventories.get(view.gateway, view.key)
    incidents = service.inventories.incidents_of(it, PAGE_ROWS + 1)
    return {"it": it, "incidents": incidents[:PAGE_ROWS], "has_more": len(incidents) > PAGE_ROWS}

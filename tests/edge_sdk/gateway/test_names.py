import json
import socket
import zlib

import msgspec.inspect as types
import pytest
from msgspec import json as encoding
from msgspec import msgpack

from edge_sdk.flows import Flow, LookUp
from edge_sdk.gateway.pseudonyms import Pseudonyms
from edge_sdk.incidents.events import Incident
from tests.edge_sdk.flows.samples import ZEEK_HEADER, zeek_rows
from tests.gateways import START, Watched, configure, query, until

PUMP, DESK, SERVER = "10.0.0.5", "10.0.0.6", "192.0.2.7"


def names_given(gateway, *records):
    """The name that detection sees on each flow."""
    ensemble, seen = gateway._models.ensemble, []
    score = ensemble.score

    def watch(batch):
        seen.extend(batch.get("dst_name", [""] * len(batch["ts"])))
        return score(batch)

    ensemble.score = watch
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(gateway.settings.socket_path))
        client.sendall(encoding.Encoder().encode_lines(records))
        until(lambda: len(seen) == sum(isinstance(each, Flow) for each in records))
    ensemble.score = score
    return seen


def flow(source):
    return Flow(START + 60, 1, "tcp", source, 40000, SERVER, 443, 5, 5, 500, 900)


def test_a_device_keeps_its_names_across_a_restart_and_a_workstation_does_not(tmp_path):
    settings = configure(tmp_path)
    browsed = [LookUp(START + n, DESK, f"www.site-{n}.example", [SERVER]) for n in range(20)]
    with Watched(settings) as gateway:
        assert gateway.submit(LookUp(START, PUMP, "Updates.Vendor.Example.", [SERVER]))
        given = names_given(gateway, *browsed, flow(PUMP), flow(DESK))
        assert given == ["updates.vendor.example", "www.site-19.example"]
    with Watched(settings) as gateway:
        assert names_given(gateway, browsed[0], flow(PUMP)) == ["updates.vendor.example"]
        gateway.submit(LookUp(START, PUMP, "time.vendor.example", ["192.0.2.8"]))
    ((stored,),) = query(tmp_path, "SELECT value FROM state WHERE key = 'names'")
    assert b"time.vendor.example" in zlib.decompress(stored)
    assert b"site-" not in zlib.decompress(stored)

    with Watched(configure(tmp_path, "payloads = false")) as gateway:
        assert names_given(gateway, flow(PUMP)) == [""]
    assert not query(tmp_path, "SELECT value FROM state WHERE key = 'names'")


def browse(gateway, sites):
    for n in sites:
        address = f"52.{n}.1.1"
        gateway.submit(LookUp(START + n, DESK, f"www.site-{n}.example", [address]))
        gateway.submit(Flow(START + n, 1, "tcp", DESK, 40000, address, 443, 5, 5, 500, 900))


@pytest.mark.parametrize(
    ("sites", "stated"),
    [(40, ""), (1, f'[[device]]\nname = "desk"\naddress = "{DESK}"\ngeneral_purpose = true')],
    ids=["learned", "stated"],
)
def test_once_a_workstation_is_recognised_no_stored_byte_has_its_names(tmp_path, sites, stated):
    def stored():
        """The two values as they are in the file, and what they unpack to."""
        values = dict(query(tmp_path, "SELECT key, value FROM state"))
        packed = values["names"], msgpack.decode(values["baseline"])["compressed"]
        return packed, list(map(zlib.decompress, packed))

    with Watched(configure(tmp_path, model=False)) as gateway:
        browse(gateway, range(10))
    earlier, unpacked = stored()
    assert all(b"site-3" in each for each in unpacked)
    with Watched(configure(tmp_path, stated, model=False)) as gateway:
        browse(gateway, range(10, 10 + sites))
    files = b"".join(file.read_bytes() for file in (tmp_path / "state").iterdir())
    assert not any(b"site-" in each for each in (files, *stored()[1]))
    assert not any(each[20:60] in files for each in earlier)


def test_a_damaged_name_table_is_reported(tmp_path):
    settings = configure(tmp_path)
    with Watched(settings) as gateway:
        gateway.submit(LookUp(START, PUMP, "a.example", [SERVER]))
    query(tmp_path, "UPDATE state SET value = x'00ff' WHERE key = 'names'")
    with Watched(settings) as gateway:
        assert "names are learned again" in gateway.notice("damaged state").message


def test_a_followed_log_gives_names_to_submitted_flows(tmp_path):
    answer = {"ts": START, "uid": "C", "id.orig_h": PUMP, "id.resp_p": 53, "query": "a.example"}
    (tmp_path / "dns.log").write_text(json.dumps(answer | {"answers": [SERVER]}) + "\n")
    (tmp_path / "conn.log").write_text(ZEEK_HEADER + zeek_rows([1]))
    with Watched(configure(tmp_path, '[[input]]\nlog = "conn.log"')) as gateway:
        until(lambda: gateway.status().flows)
        assert names_given(gateway, flow(PUMP)) == ["a.example"]


# Text from a fixed vocabulary, or from the detector. Any other text field must not be shared.
NOT_OF_THE_SITE = {"class_", "classes", "feature", "proto", "named_by", "ended"}


def filled(kind, text):
    """A value of this type with `text` in every place that can hold one."""
    match kind:
        case types.StructType(cls, fields):
            return cls(
                **{
                    each.name: filled(each.type, "x" if each.name in NOT_OF_THE_SITE else text)
                    for each in fields
                }
            )
        case types.UnionType(options):
            texts = [each for each in options if isinstance(each, types.StrType)]
            return filled((texts or options)[0], text)
        case types.CollectionType(item):
            return [filled(item, text)]
        case types.TupleType(items):
            return tuple(filled(item, text) for item in items)
        case types.DictType(key, value):
            return {filled(key, text): filled(value, text)}
        case types.LiteralType(values):
            return values[0]
    return text if isinstance(kind, types.StrType | types.AnyType) else 1


def test_no_text_field_of_an_incident_is_shared_pseudonymously():
    incident = filled(types.type_info(Incident), "SECRET")
    shared = Pseudonyms(bytes(32), b"").pseudonymise(incident)
    assert encoding.encode(incident).count(b"SECRET") > 15
    assert b"secret" not in encoding.encode(shared).lower()
    hidden = shared.examples[0].flow
    assert [hidden.dst_name] == [hidden.query] == shared.names
    assert hidden.dst_name.endswith(".invalid")
    assert hidden.dst_name != Pseudonyms(b"1" * 32, b"").pseudonymise(incident).names[0]

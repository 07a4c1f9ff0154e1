"""The embedded MQTT broker, for a fleet that has none of its own."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import iotcore

from edge_sdk.errors import FleetError
from edge_sdk.mqtt.broker import Address, Broker
from edge_sdk.mqtt.connection import MAX_PACKET_BYTES

# rumqttd keeps a log for each subscription, delivered or not, and by default lets it reach 1 GB.
# Here a gateway's log holds one large model, and the coordinator's a thousand uploads.
_CONFIGURATION = """
id = 0

[router]
max_connections = 10000
max_outgoing_packet_count = 200
max_segment_size = 524288
max_segment_count = 4

[router.custom_segment.'fedward/+/up/+']
max_segment_size = 4194304
max_segment_count = 12

[v4.1]
name = "fedward"
listen = "{listen}"
next_connection_delay_ms = 0

[v4.1.connections]
connection_timeout_ms = 60000
max_payload_size = {max_packet}
max_inflight_count = 200
dynamic_filters = false
"""


@contextmanager
def embedded_broker(host: str = "127.0.0.1", port: int = 0) -> Iterator[Broker]:
    """Run a broker in a child process that ends with the block, or with this process.

    It has no passwords and no ACLs: whoever reaches it can disturb the fleet's traffic, though
    not read or forge it. Its memory levels off at about 110 MB plus 2 to 3 MB per gateway.

    Args:
        host: The address to listen on.
        port: 0 takes a free one.

    Raises:
        FleetError: The address is in use, or the broker did not start.
    """
    try:
        family, *_, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(where[:2], family=family) as probe:
            host, port = probe.getsockname()[:2]
        listen = str(Address("", host, port)).removeprefix("://")
        with TemporaryDirectory() as folder:
            path = Path(folder, "broker.toml")
            path.write_text(_CONFIGURATION.format(listen=listen, max_packet=MAX_PACKET_BYTES))
            process = iotcore.Broker(config_path=str(path)).start(timeout=30)
    except (OSError, RuntimeError) as error:
        raise FleetError(f"the embedded broker cannot listen on {host}:{port}: {error}") from error
    try:
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        yield Broker((Address("mqtt", reachable, port),))
    finally:
        process.stop()

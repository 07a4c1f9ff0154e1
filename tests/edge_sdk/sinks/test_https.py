import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import replace

from bench.data.sensors import port_scan
from edge_sdk.sinks.outlets import Outlet
from edge_sdk.sinks.settings import Sink
from tests.gateways import START, Watched, configure


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        status = server.statuses.pop(0) if server.statuses else 204
        if (self.path, self.headers["Authorization"]) != ("/hook/s3cret?a=1", server.authorization):
            status = 401
        if status == 204:
            server.received.append(body)
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(certificates):
    """It answers with each of its `statuses` in turn, and then accepts."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "server.crt", certificates / "server.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.received, server.statuses, server.authorization = [], [], None
        server.url = f"https://127.0.0.1:{server.server_port}/hook/s3cret?a=1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_events_wait_for_the_right_token_and_no_secret_is_reported(
    collector, certificates, tmp_path
):
    collector.authorization = "Splunk right-t0ken"
    (tmp_path / "token").write_text("wrong-t0ken")
    sink = f'url = "{collector.url}"\nca_file = "{certificates}/ca.crt"\ntoken_file = "token"'
    with Watched(configure(tmp_path, f'[[sink]]\n{sink}\ntoken_type = "Splunk"')) as gateway:
        gateway.feed(port_scan(100, START))
        assert "answered 401" in gateway.notice("sink down").message
        (tmp_path / "token").write_text("right-t0ken\r\n", encoding="utf-8-sig")
        gateway.notice("recovered")
        said = f"{gateway.status()} {gateway.notices}"
    states = [each["fedward"].get("state") for each in collector.received]
    assert list(filter(None, states)) == [each.state for each in gateway.incidents] != []
    assert "t0ken" not in said
    assert "s3cret" not in said


def test_a_failure_repeats_nothing_and_a_refused_event_costs_only_itself(
    collector, certificates, event
):
    outlet = Outlet(Sink(url=collector.url, ca_file=certificates / "ca.crt"), most_bytes=0)
    events = [replace(event, gateway=name) for name in "abc"]
    for statuses in [307], [400, 400, 400], [204, 429]:
        collector.statuses += statuses
        with pytest.raises(OSError, match=f"answered {statuses[-1]}"):
            outlet.write(events)
    collector.statuses.append(413)
    assert outlet.write(events) == ["the server answered 413"]
    assert [each["host"] for each in collector.received] == ["a", "c"]
    with pytest.raises(ssl.SSLCertVerificationError):
        Outlet(Sink(url=collector.url), most_bytes=0).write(events)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"url": "http://127.0.0.1/"}, "is not https://"),
        ({"url": "https://me:word@127.0.0.1/"}, "no login"),
        ({"url": "https://127.0.0.1/a\r\nb"}, "no spaces"),
        ({"url": "https://127.0.0.1/", "framing": "line"}, "only for tcp:// and tls://"),
        ({"syslog": "tcp://127.0.0.1", "cert_file": "a"}, "only for tls:// and https://"),
        ({"syslog": "tls://127.0.0.1", "key_file": "a"}, "needs `cert_file`"),
    ],
)
def test_a_sink_that_cannot_work_is_refused(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        Sink(**settings)

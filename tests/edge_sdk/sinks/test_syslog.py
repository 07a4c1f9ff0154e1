"""Syslog against real receivers."""

import json
import os
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from bench.data.sensors import port_scan
from edge_sdk.sinks.formats import cef
from edge_sdk.sinks.outlets import Outlet
from edge_sdk.sinks.settings import Sink
from tests.gateways import START, Watched, configure, lines_of, until

SYSLOG_NG = Path(__file__).parents[3] / ".venv-syslog-ng"
"""Where `.ci/run` unpacks Debian's package."""

RSYSLOG_SETTINGS = r"""
    module(load="imudp") module(load="imtcp")
    global(DefaultNetstreamDriverCAFile="{tls}/ca.crt"
        DefaultNetstreamDriverCertFile="{tls}/server.crt"
        DefaultNetstreamDriverKeyFile="{tls}/server.key")
    input(type="imudp" address="127.0.0.1" port="{udp}" ruleset="r")
    input(type="imtcp" address="127.0.0.1" port="{tcp_line}" ruleset="r")
    input(type="imtcp" address="127.0.0.1" port="{tcp_length}" ruleset="r")
    input(type="imtcp" address="127.0.0.1" port="{tls_line}" ruleset="r"
        StreamDriver.Name="ossl" StreamDriver.Mode="1" StreamDriver.AuthMode="x509/certvalid")
    input(type="imtcp" address="127.0.0.1" port="{tls_length}" ruleset="r"
        StreamDriver.Name="ossl" StreamDriver.Mode="1" StreamDriver.AuthMode="x509/certvalid")
    template(name="t" type="list" option.jsonf="on") {{
        property(outname="pri" name="pri" format="jsonf")
        property(outname="host" name="hostname" format="jsonf")
        property(outname="app" name="app-name" format="jsonf")
        property(outname="msgid" name="msgid" format="jsonf")
        property(outname="msg" name="msg" format="jsonf")
        property(outname="at" name="timereported" dateFormat="unixtimestamp" format="jsonf")
    }}
    ruleset(name="r") {{ action(type="omfile" file="{log}" template="t") }}
"""
SYSLOG_NG_SETTINGS = r"""@version: 3.38
    options {{ keep-hostname(yes); use-dns(no); }};
@define server 'ca-file("{tls}/ca.crt") cert-file("{tls}/server.crt") key-file("{tls}/server.key")'
    source s {{
        syslog(ip(127.0.0.1) port({udp}) transport(udp));
        network(ip(127.0.0.1) port({tcp_line}) flags(syslog-protocol));
        syslog(ip(127.0.0.1) port({tcp_length}));
        network(ip(127.0.0.1) port({tls_line}) flags(syslog-protocol) transport(tls) tls(`server`));
        syslog(ip(127.0.0.1) port({tls_length}) transport(tls) tls(`server`));
    }};
    template t "$(format-json pri=$PRI host=$HOST app=$PROGRAM msgid=$MSGID msg=$MSG at=$UNIXTIME)\n";
    log {{ source(s); destination {{ file("{log}" template(t)); }}; }};
"""  # noqa: E501


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


class Receiver:
    """A syslog server with a port for each transport and framing. TLS needs a certificate."""

    def __init__(self, name, folder, certificates, require):
        kinds = "udp", "tcp_line", "tcp_length", "tls_line", "tls_length"
        self.ports = dict(zip(kinds, free_ports(5), strict=True))
        self.log, settings = folder / "parsed.json", folder / "receiver.conf"
        text = RSYSLOG_SETTINGS if name == "rsyslog" else SYSLOG_NG_SETTINGS
        settings.write_text(text.format(tls=certificates, log=self.log, **self.ports))
        libraries = SYSLOG_NG / "usr/lib/syslog-ng"
        self._environment = os.environ | {"LD_LIBRARY_PATH": str(libraries)}
        if name == "rsyslog":
            program = shutil.which("rsyslogd") or shutil.which("rsyslogd", path="/usr/sbin")
            has_tls = any(Path("/usr/lib").glob("*/rsyslog/lmnsd_ossl.so"))
            require(program and has_tls, "rsyslog and rsyslog-openssl are not installed")
            self._command = [program, "-n", "-iNONE", "-f", settings]
        else:
            require(libraries.is_dir(), "syslog-ng is not unpacked: see .ci/run")
            self._command = [SYSLOG_NG / "usr/sbin/syslog-ng", "-F", "--no-caps", "-f", settings]
            self._command += [f"--module-path={next(libraries.glob('[0-9]*'))}"]
            self._command += [
                f"--{it}={folder / it}" for it in ("persist-file", "pidfile", "control")
            ]

    @contextmanager
    def running(self):
        def listens(kind):
            assert server.poll() is None
            with socket.socket() as probe:
                return kind == "udp" or probe.connect_ex(("127.0.0.1", self.ports[kind])) == 0

        with subprocess.Popen(self._command, env=self._environment) as server:
            try:
                until(lambda: all(map(listens, self.ports)))
                yield
            finally:
                server.kill()


@pytest.fixture(params=["rsyslog", "syslog-ng"])
def receiver(request, tmp_path, certificates, require):
    return Receiver(request.param, tmp_path, certificates, require)


@contextmanager
def serving(handle):
    """The port of a TCP server that calls `handle` with each connection."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def far_away(port):
    """A relay to that port, which holds everything for 40 ms each way."""

    def relay(client):
        with socket.create_connection(("127.0.0.1", port)) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(65_536)
                time.sleep(0.04)
                if not data:
                    return
                (server if source is client else client).sendall(data)

    return serving(relay)


def send(events, **settings):
    with closing(Outlet(Sink(**settings), most_bytes=0)) as outlet:
        return outlet.write(events)


def test_each_field_is_parsed_in_every_transport_and_framing(event, receiver, certificates):
    hostile = replace(event, about=replace(event.about, host='a|b\n<1>1 "e"\r\x1b[2J\0'))
    tls = {"ca_file": certificates / "ca.crt", "cert_file": certificates / "client.crt"}
    tls["key_file"] = certificates / "client.key"
    others = {
        "tcp_length": {"framing": "length"},
        "tls_line": tls | {"framing": "line"},
        "tls_length": tls,
    }
    with receiver.running():
        for kind, port in receiver.ports.items():
            send([hostile] * 2, syslog=f"{kind[:3]}://127.0.0.1:{port}", **others.get(kind, {}))
        until(lambda: len(lines_of(receiver.log)) >= 10)
    expected = {"pri": "131", "host": "icu", "app": "fedward", "msgid": "incident"}
    expected |= {"msg": cef(hostile).decode(), "at": str(int(START))}
    assert lines_of(receiver.log) == [expected] * 10


def test_a_distant_server_that_wants_a_certificate_is_down_without_one(
    event, receiver, certificates
):
    with receiver.running(), far_away(receiver.ports["tls_length"]) as port:
        url = f"tls://127.0.0.1:{port}"
        with pytest.raises(OSError, match=r"certificate required|closed the connection"):
            send([event], syslog=url, ca_file=certificates / "ca.crt")
        with pytest.raises(ssl.SSLCertVerificationError):
            send([event], syslog=url)
        with pytest.raises(OSError, match=r"absent\.crt cannot be used"):
            send([event], syslog=url, cert_file=certificates / "absent.crt")
    assert not lines_of(receiver.log)


def test_a_receiver_that_only_splits_lines_sees_each_event_end(event):
    lines = []
    with (
        serving(lambda client: lines.extend(client.makefile("rb"))) as port,
        closing(Outlet(Sink(syslog=f"tcp://127.0.0.1:{port}"), most_bytes=0)) as outlet,
    ):
        outlet.write([event, event])
        until(lambda: len(lines) == 2)
    assert all(line.startswith(b"<131>1 ") and line.endswith(cef(event) + b"\n") for line in lines)


def test_an_event_too_long_for_udp_costs_only_itself(event):
    long = replace(event, about=replace(event.about, reason="x" * 70_000))
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        url = f"udp://127.0.0.1:{server.getsockname()[1]}"
        assert send([long, event], syslog=url) == ["it is too long for UDP"]
        assert server.recv(65_536).endswith(cef(event))


@pytest.mark.parametrize("receiver", ["rsyslog"], indirect=True)
def test_a_sink_that_was_down_gets_its_incidents_later_even_after_a_restart(receiver, tmp_path):
    url = f"tcp://127.0.0.1:{receiver.ports['tcp_line']}"
    settings = configure(tmp_path, f'[[sink]]\nsyslog = "{url}"\nformat = "eve"')

    def incidents():
        events = [json.loads(line["msg"])["fedward"] for line in lines_of(receiver.log)]
        return [(each["id"], each["state"]) for each in events if each["type"] == "incident"]

    with Watched(settings) as first:
        first.feed(port_scan(100, START))
        assert "is down" in first.notice("sink down").message
    with Watched(settings) as second:
        second.notice("sink down")
        with receiver.running():
            until(lambda: incidents() == [(each.id, each.state) for each in first.incidents])
            until(lambda: not second.status().problems)
    assert first.incidents

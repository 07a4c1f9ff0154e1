"""Real daemons in one folder, driven only through what the manual documents.

It imports nothing of fedward, so it drives whichever version the running Python has installed.
"""

import json
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

_AT_A_DATE = (
    "import runpy, time_machine;"
    "time_machine.travel({}).start();"
    "runpy.run_module('edge_sdk', run_name='__main__')"
)


def scan(source, start, ports=60):
    probe = {"duration": 0, "proto": "tcp", "src_ip": source, "src_port": 40_000}
    probe |= {"dst_ip": "10.20.0.13", "src_packets": 1, "src_bytes": 44}
    probe |= {"dst_packets": 0, "dst_bytes": 0}
    return [probe | {"ts": start + port / 100, "dst_port": port} for port in range(1, ports + 1)]


class Daemons(ExitStack):
    """Each daemon has a file NAME.toml in the folder. With `now`, its clock starts at that time.

    Attributes:
        environment: For the next commands and daemons. Its `PYTHONPATH` can choose their version.
    """

    def __init__(self, folder, *, now=None):
        super().__init__()
        self.folder, self._running = folder, {}
        self.environment = None
        start = ["-c", _AT_A_DATE.format(now)] if now else ["-m", "edge_sdk"]
        self._program = [sys.executable, *start]
        self._http = build_opener(ProxyHandler({}), HTTPCookieProcessor())
        self.callback(lambda: self.stop(*self._running))
        with (
            socket.create_server(("127.0.0.1", 0)) as web,
            socket.create_server(("127.0.0.1", 0)) as broker,
        ):
            self._ports = {"8470": str(web.getsockname()[1]), "1883": str(broker.getsockname()[1])}
        self._url = f"http://127.0.0.1:{self._ports['8470']}"

    def fedward(self, *arguments):
        result = subprocess.run(
            [*self._program, *arguments],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def start(self, *names):
        for name in names:
            text = (self.folder / f"{name}.toml").read_text()
            on_free_ports = re.sub(r"\b(8470|1883)\b", lambda port: self._ports[port[0]], text)
            (self.folder / f"{name}.running").write_text(on_free_ports)
            kind = "coordinator" if name == "coordinator" else "gateway"
            with (self.folder / f"{name}.out").open("a") as output:
                command = [*self._program, kind, f"{name}.running"]
                self._running[name] = subprocess.Popen(
                    command, cwd=self.folder, env=self.environment, stderr=output
                )
        self.until(lambda: all(map(self._answers, names)))

    def stop(self, *names):
        processes = [self._running.pop(name) for name in names]
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()

    def until(self, condition, timeout_s=240):
        deadline = time.monotonic() + timeout_s
        while not (outcome := condition()):
            alive = all(process.poll() is None for process in self._running.values())
            assert alive, self._output()
            assert time.monotonic() < deadline, self._output()
            time.sleep(0.1)
        return outcome

    def api(self, path, body=None):
        """A GET, or with a body a POST."""
        token = (self.folder / "state/coordinator/token").read_text().strip()
        content = None if body is None else json.dumps(body).encode()
        request = Request(f"{self._url}/api/{path}", content, {"Authorization": f"Bearer {token}"})
        return json.loads(self._fetch(request))

    def console(self, path, **form):
        """A page's HTML. With a form, that of the page that follows it."""
        token = (self.folder / "state/coordinator/token").read_text().strip()
        for page, fields in ("/login", {"name": "Night shift", "token": token}), (path, form):
            content = urlencode(fields).encode() or None
            html = self._fetch(Request(self._url + page, content, {"Origin": self._url}))
        return html

    def ask(self, gateway, command, **arguments):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(self.folder / "state" / gateway / "gateway.sock"))
            with client.makefile("rw") as lines:
                print(json.dumps({"command": command, **arguments}), file=lines, flush=True)
                reply = json.loads(lines.readline())
        assert reply["type"] != "error", reply
        return reply

    def append_flows(self, gateway, flows):
        """Adds them to its log, and returns once it has scored them."""
        before = self.ask(gateway, "status")["flows"]
        with (self.folder / f"{gateway}.log").open("a") as log:
            log.writelines(json.dumps(flow) + "\n" for flow in flows)
        self.until(lambda: self.ask(gateway, "status")["flows"] >= before + len(flows))

    def _fetch(self, request):
        with self._http.open(request) as response:
            return response.read().decode()

    def _answers(self, name):
        with suppress(OSError):
            return self.api("status") if name == "coordinator" else self.ask(name, "status")
        return False

    def _output(self):
        return "".join(f"{path.name}:\n{path.read_text()}" for path in self.folder.glob("*.out"))

"""Real brokers on loopback, for tests."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack


def find(program):
    """Debian keeps its servers in /usr/sbin, which an ordinary user's PATH lacks."""
    return shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return outcome


class Server:
    """A process that listens on a port, and can be killed and started again."""

    def __init__(self, command, port):
        self.command, self.port, self.url = command, port, f"mqtt://127.0.0.1:{port}"

    def __enter__(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self.command, **quiet)
        try:
            wait_until(self._is_listening)
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.__enter__()

    def _is_listening(self):
        assert self.process.poll() is None, f"{self.command} exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def mosquitto(folder, port=None):
    """With no port, an open broker; with one, the mosquitto.conf that is in the folder."""
    path = folder / "mosquitto.conf"
    if port is None:
        (port,) = free_ports(1)
        path.write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n")
    # Started as root it would become another user, who cannot read the test's folder.
    path.write_text(f"user {getpass.getuser()}\n{path.read_text()}")
    return Server([find("mosquitto"), "-c", str(path)], port)


def nats_cluster(folder):
    ports = free_ports(9)
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports[3:6])
    nodes = []
    for n in range(3):
        path = folder / f"node{n}.conf"
        path.write_text(
            f"server_name: node{n}\n"
            f"listen: 127.0.0.1:{ports[n]}\n"
            f'jetstream {{ store_dir: "{folder}/store{n}" }}\n'
            f"cluster {{ name: test, listen: 127.0.0.1:{ports[3 + n]}, routes: [{routes}] }}\n"
            f"mqtt {{ listen: 127.0.0.1:{ports[6 + n]} }}\n"
        )
        nodes.append(Server([find("nats-server"), "-c", str(path)], ports[6 + n]))
    return nodes

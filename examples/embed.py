"""A gateway inside a Python program: python embed.py gateway.toml

It submits a synthetic port scan, and prints the incident as it opens, grows and closes. On its
first run, it learns the settings' `model` from synthetic traffic.
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.ward import ward_flows, write_conn_log
from edge_sdk import Gateway

settings = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("gateway.toml")
gateway = Gateway.from_config(settings, on_incident=print)

if (model := gateway.settings.model) and not model.exists():
    with TemporaryDirectory() as folder:
        write_conn_log(ward_flows(5000, seed=0), log := Path(folder, "conn.log"))
        subprocess.run([sys.executable, "-m", "edge_sdk", "learn", log, "--out", model], check=True)

with gateway:
    for port in range(1, 501):
        gateway.submit(
            {
                "ts": time.time(),
                "duration": 0,
                "proto": "tcp",
                "src_ip": "10.20.1.12",
                "src_port": 40_000,
                "dst_ip": "10.20.0.13",
                "dst_port": port,
                "src_packets": 1,
                "src_bytes": 44,
                "dst_packets": 0,
                "dst_bytes": 0,
            }
        )
        time.sleep(0.001)

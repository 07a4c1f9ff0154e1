"""A gateway inside a Python program: python embed.py gateway.toml

It submits a synthetic port scan, and prints the incident as it opens, grows and closes.
"""

import sys
import time

from edge_sdk import Gateway

with Gateway.from_config(sys.argv[1], on_incident=print) as gateway:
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

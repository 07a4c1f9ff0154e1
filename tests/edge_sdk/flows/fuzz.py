"""Coverage-guided fuzzing of every file reader, with atheris, which CI does not install.

    python -m tests.edge_sdk.flows.fuzz CORPUS_FOLDER -max_total_time=300

Add what it finds as an `@example` in test_any_bytes.py.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["edge_sdk"]):
    from tests.edge_sdk.flows.test_any_bytes import SEEDS, check

for number, seed in enumerate(SEEDS):
    Path(sys.argv[1], f"seed-{number}").write_bytes(seed)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "input")

    def try_input(data):
        path.write_bytes(data)
        check(path)

    atheris.Setup(sys.argv, try_input)
    atheris.Fuzz()

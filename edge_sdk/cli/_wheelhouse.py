"""An offline folder of wheels for a device, with their hashes and a bill of materials."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import PackageMetadata, PathDistribution
from pathlib import Path
from typing import Any, NamedTuple

from edge_sdk.errors import FedwardError, InputError
from firmware_profiles import Profile

FROM_THE_SYSTEM = ("numpy<2", "pynacl", "msgspec")
"""These have no wheel for ARMv7, and must come from the distribution or be built for the image."""


class _Wheel(NamedTuple):
    metadata: PackageMetadata
    sha256: str

    @property
    def name(self) -> str:
        return _canonical(self.metadata["Name"])

    @property
    def url(self) -> str:
        return f"pkg:pypi/{self.name}@{self.metadata['Version']}"


def build(profile: Profile, source: Path, out: Path, *, python: str) -> None:
    """Fill `out` with wheels, `requirements.txt` and `sbom.json`, from a fedward checkout."""
    if not (source / "firmware_profiles").is_dir():
        raise InputError(f"{source}: is not a checkout of fedward: see --source")
    if not re.fullmatch(r"3\.[1-9]\d", python):
        raise InputError(f"--python is a version from 3.10 on, such as 3.12, not {python!r}")
    if any(out.glob("*.whl")):
        raise InputError(f"{out}: already holds wheels")
    # Downloaded to a temporary folder, so that a failure leaves `out` empty for a retry.
    with tempfile.TemporaryDirectory() as folder:
        _gather(profile, source, Path(folder), python)
        out.mkdir(parents=True, exist_ok=True)
        for path in Path(folder).iterdir():
            shutil.move(path, out / path.name)


def _gather(profile: Profile, source: Path, out: Path, python: str) -> None:
    _pip("wheel", "--no-deps", "--wheel-dir", out, source.resolve())
    (own,) = out.glob("*.whl")
    # pip reads a requirement's markers as this machine would, so what they add is named here.
    wanted: list[str | Path] = [own]
    if profile.runtime == "tflite-runtime":
        wanted = ["--no-deps", profile.runtime, "click", "paho-mqtt", "tomli-w"]
    if python == "3.10":
        wanted.append("tomli")
    newest = int(profile.glibc.partition(".")[2])
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, newest + 1))]
    platforms = [f"--platform={tag}_{profile.machine}" for tag in reversed(tags)]
    options = "--only-binary=:all:", f"--python-version={python}", f"--dest={out}"
    _pip("download", *options, *platforms, *wanted)

    wheels = sorted(map(_read, out.glob("*.whl")), key=lambda wheel: wheel.name)
    pins = (f"{w.name}=={w.metadata['Version']} --hash=sha256:{w.sha256}\n" for w in wheels)
    (out / "requirements.txt").write_text("".join(pins))
    (out / "sbom.json").write_text(json.dumps(_bill_of_materials(wheels), indent=2) + "\n")


def _bill_of_materials(wheels: list[_Wheel]) -> dict[str, Any]:
    """CycloneDX 1.6."""
    urls = {wheel.name: wheel.url for wheel in wheels}
    components = {wheel.name: _component(wheel) for wheel in wheels}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": components.pop("fedward") | {"type": "application"}},
        "components": list(components.values()),
        "dependencies": [
            {"ref": wheel.url, "dependsOn": [urls[name] for name in urls if name in _needs(wheel)]}
            for wheel in wheels
        ],
    }


def _component(wheel: _Wheel) -> dict[str, Any]:
    fields = wheel.metadata.json
    licence = str(fields.get("license_expression") or fields.get("license") or "").strip()
    return {
        "type": "library",
        "bom-ref": wheel.url,
        "name": wheel.name,
        "version": fields["version"],
        "purl": wheel.url,
        "hashes": [{"alg": "SHA-256", "content": wheel.sha256}],
        "licenses": [{"license": {"name": licence.splitlines()[0]}}] if licence else [],
    }


def _needs(wheel: _Wheel) -> set[str]:
    # msgspec is the one dependency that fedward takes with an extra.
    lines = wheel.metadata.get_all("Requires-Dist") or []
    wanted = [line for line in lines if not re.search(r"extra == .(?!toml\b)", line)]
    return {_canonical(re.split(r"[^\w.-]", line)[0]) for line in wanted}


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _read(path: Path) -> _Wheel:
    with zipfile.ZipFile(path) as archive:
        (info,) = (
            each for each in zipfile.Path(archive).iterdir() if each.name.endswith(".dist-info")
        )
        metadata = PathDistribution(info).metadata
    return _Wheel(metadata, hashlib.sha256(path.read_bytes()).hexdigest())


def _pip(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "pip", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
        raise FedwardError(f"pip {arguments[0]} failed: {last_line}")

"""The errors that fedward raises on purpose. Each message is one line that names the cause."""


class FedwardError(Exception):
    """The base of them all; the command line prints these without a traceback."""


class InputError(FedwardError):
    """A file, a batch or a setting from the user cannot be used."""


class BundleError(FedwardError):
    """A bundle is damaged, from an unknown signer, or newer than this program."""


class ProtocolError(FedwardError):
    """Another party sent something that the protocol forbids."""


class FleetError(FedwardError):
    """The fleet could not do what was asked: no broker, too few gateways, no finished group."""


def describe_error(error: Exception) -> str:
    """Its message; the system's own errors as "FILE: cause", like ours."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def check_format(what: str, version: int, known: int) -> None:
    """Raises `InputError` for something stored in a format that this release does not read."""
    if version != known:
        raise InputError(
            f"{what} has format {version} and this fedward reads format {known}: upgrade fedward"
        )

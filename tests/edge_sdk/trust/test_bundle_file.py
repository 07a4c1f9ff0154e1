import pytest
from msgspec.structs import replace

from edge_sdk.errors import BundleError, InputError
from edge_sdk.trust.bundle_file import open_release, sign_release
from edge_sdk.trust.identity import Authority, Keys

AUTHORITY = Authority.create("ward")
COORDINATOR = AUTHORITY.enrol("coordinator", "coordinator")
BUNDLE = sign_release(COORDINATOR, 7, b"payload")


def test_a_release_opens():
    release = open_release(BUNDLE, AUTHORITY.public_key)
    assert (release.signer.fleet, release.id, release.payload) == ("ward", (1, 7), b"payload")


def test_any_changed_or_missing_byte_is_refused_even_without_the_authority():
    for at in range(len(BUNDLE)):
        changed = [BUNDLE[:at] + bytes([BUNDLE[at] ^ bit]) + BUNDLE[at + 1 :] for bit in (1, 128)]
        for damaged in (*changed, BUNDLE[:at], BUNDLE + bytes(at + 1)):
            with pytest.raises(BundleError):
                open_release(damaged)


@pytest.mark.parametrize(
    "signer", [Authority.create("ward").enrol("coordinator", "coordinator"), AUTHORITY.enrol("icu")]
)
def test_only_the_fleets_coordinator_passes_the_check_of_origin(signer):
    bundle = sign_release(signer, 1, b"payload")
    assert open_release(bundle).payload == b"payload"
    with pytest.raises(BundleError, match="not signed by a coordinator"):
        open_release(bundle, AUTHORITY.public_key)


def test_a_newer_format_is_named():
    with pytest.raises(BundleError, match=r"format 2 .* upgrade"):
        open_release(BUNDLE[:9] + b"\2" + BUNDLE[10:])


def test_the_authority_refuses_forged_weak_and_reused_keys():
    authority, keys, weak = Authority.create("ward"), Keys(), Keys()
    authority.certify(keys.request("icu"))
    weak.box_key = bytes(32)
    for request, why in [
        (replace(Keys().request("icu"), name="theatre"), "not signed by its own key"),
        (keys.request("theatre"), "already belong to icu"),
        (weak.request("theatre"), "weak key"),
        (Keys().request("coordinator"), "cannot be called"),
    ]:
        with pytest.raises(InputError, match=why):
            authority.certify(request)


@pytest.mark.parametrize("name", ["", "a/b", "a+", "#", "a.b", "a b", "a\n", "-a", "é", "a" * 49])
def test_a_name_is_safe_in_a_topic_and_a_path(name):
    with pytest.raises(InputError, match="cannot be a name"):
        Keys().request(name)

"""The command `keys`, checked against openssl, and the example of a service."""

import hashlib
import re
import shutil
import subprocess
import sys
import tarfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml
from cryptography import x509

from fl_dp.errors import FlDpError
from fl_dp.network.endpoint import SiteEndpoint
from tests.network.consortium import TLS_FILES, Consortium, fingerprint
from tests.network.ends import (
    assert_connects,
    make_parties,
    site_file,
    write_file,
)

ROOT = Path(__file__).parents[2]
COORDINATOR = "--coordinator 127.0.0.1 --coordinator Hub.test"


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    done = subprocess.run([name, *map(str, arguments)], capture_output=True)
    assert done.returncode == 0, done.stderr + done.stdout
    return done


def openssl(line):
    return tool("openssl", *line.split()).stdout


def assert_strictly_valid(folder, purpose, authority="authority.pem"):
    certificate = f"{folder}/certificate.pem"
    trusted = f"-CAfile {folder}/{authority} -untrusted {certificate}"
    openssl(f"verify -x509_strict -purpose {purpose} {trusted} {certificate}")
    openssl(f"verify -x509_strict -check_ss_sig {trusted} {folder}/{authority}")


def contents(*folders):
    return {path: path.read_bytes() for name in folders for path in Path(name).rglob("*.*")}


@pytest.fixture
def consortium(capfd):
    consortium = Consortium(capfd)
    consortium.keys("authority ca")
    consortium.certify("coordinator", COORDINATOR)
    for name in "ab":
        consortium.add_site(name)
    return consortium


def test_parties_that_made_their_own_keys_connect(consortium):
    assert_connects(site_file("a"))
    assert_connects(site_file("b", server_name="hub.test"))


def test_all_certificates_are_strictly_valid(consortium):
    make_parties(under="trial")
    for under in (".", "trial"):
        assert_strictly_valid(f"{under}/coordinator", "sslserver")
        assert_strictly_valid(f"{under}/a", "sslclient")


def test_each_private_key_is_in_one_file_that_only_its_owner_reads(consortium):
    private = {path: text for path, text in contents(".").items() if b"PRIVATE KEY" in text}
    of_sites = {f"{site}/{name}.pem" for site in "ab" for name in ("key", "mask_key")}
    assert set(map(str, private)) == {"ca/authority_key.pem", "coordinator/key.pem", *of_sites}
    assert len(set(private.values())) == len(private)
    assert {path.stat().st_mode & 0o777 for path in private} == {0o600}


def test_fingerprints_are_the_sha_256_of_the_public_key(consortium):
    def expected(key):
        return hashlib.sha256(openssl(f"pkey -in {key} -pubout -outform DER")).hexdigest()

    printed = consortium.keys("request a --site a") + consortium.keys("show a/party.yaml")
    for whose, key in [
        ("request's", "a/key.pem"),
        ("Its", "a/key.pem"),
        ("authority's", "ca/authority_key.pem"),
    ]:
        assert fingerprint(printed, whose).replace("-", "") == expected(key)
    assert "hub.test" in consortium.keys("show coordinator/party.yaml")


@pytest.mark.parametrize("forgery", ["replaced", "replaced everywhere", "swapped", "added"])
def test_the_sites_fingerprints_differ_if_a_mask_key_is_forged(forgery, consortium):
    consortium.add_site("c")
    assert len(set(consortium.sites_fingerprints())) == 1
    true = consortium.peers
    (forged,) = yaml.safe_load(consortium.keys("request x --site x").splitlines()[-1]).values()
    changes = {"swapped": {"b": true["c"], "c": true["b"]}, "added": {"x": forged}}
    for site in "abc" if forgery == "replaced everywhere" else "a":
        write_file(site, peers=true | changes.get(forgery, {"b": forged}))
    at_a, at_b, _ = consortium.sites_fingerprints()
    assert at_a != at_b


def test_a_renewal_changes_only_the_request_and_the_certificate(consortium):
    before, fingerprints = contents("a"), consortium.sites_fingerprints()
    consortium.certify("a", "--site a", "--days 700")
    changed = {path.name for path, text in contents("a").items() if before.get(path) != text}
    assert changed - {"request.pem"} == {"certificate.pem"}
    renewed = x509.load_pem_x509_certificate(Path("a/certificate.pem").read_bytes())
    assert abs(renewed.not_valid_after_utc - datetime.now(UTC) - timedelta(700)) < timedelta(1)
    assert consortium.sites_fingerprints() == fingerprints
    assert_connects(site_file("a"))


def test_a_certificate_does_not_outlast_its_authority(consortium):
    consortium.certify("a", "--site a", "--days 9000")
    ends = {
        openssl(f"x509 -noout -enddate -in a/{name}.pem") for name in TLS_FILES if name != "key"
    }
    assert len(ends) == 1


def test_a_site_is_added_without_new_keys_for_the_others(consortium):
    before = contents("a", "b", "coordinator", "ca")
    consortium.add_site("c")
    changed = {path.name for path, text in before.items() if path.read_bytes() != text}
    assert changed == {"party.yaml"}
    assert_connects(site_file("c"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("authority ca", "exists already"),
        ("authority new --days 0", "--days=0"),
        ("request new --site ../a", "--site=../a"),
        ("request new --coordinator hub.test:443", "without a port"),
        ("request a/key.pem --site a", "cannot be written"),
        ("sign b/request.pem --site b --fingerprint {a} --out new", "does not have that finger"),
        ("sign a/request.pem --site a --fingerprint {a:.35} --out new", "all 64 digits"),
        ("sign a/request.pem --site b --fingerprint {a} --out new", "is for the site a, and not"),
        ("sign a/request.pem --coordinator a --fingerprint {a} --out new", "is for the site a,"),
        ("sign a/key.pem --site a --fingerprint {a} --out new", "is not a request"),
        ("sign lost.pem --site a --fingerprint {a} --out new", "lost.pem cannot be read"),
        ("sign a/request.pem --site a --fingerprint {a} --out a/key.pem", "File exists"),
        ("show lost.yaml", "lost.yaml cannot be read"),
    ],
)
def test_a_mistake_is_refused_and_changes_no_file(line, words, consortium):
    told = fingerprint(consortium.keys("request a --site a"), "request's")
    before = contents(".")
    with pytest.raises(FlDpError, match=words):
        consortium.keys(line.format(a=told) + (" --authority ca" if "sign" in line else ""))
    assert contents(".") == before and not Path("new").exists()


def test_a_request_that_was_renamed_on_its_way_is_refused(consortium):
    told = fingerprint(consortium.keys("request n --site north"), "request's")
    Path("forged.der").write_bytes(
        openssl("req -in n/request.pem -outform DER").replace(b"north", b"south")
    )
    openssl("req -inform DER -in forged.der -out forged.pem")
    with pytest.raises(FlDpError, match="has been changed"):
        consortium.keys(f"sign forged.pem --site south --fingerprint {told} --authority ca --out x")


def hospital_authority():
    """Make a root and an intermediate authority with openssl, in the folder `hospital`."""
    Path("hospital").mkdir()
    new = "req -x509 -newkey rsa:2048 -noenc -days 90 -addext keyUsage=critical,keyCertSign"
    openssl(f"{new} -subj /O=Hospital/CN=Root -keyout hospital/root.key -out hospital/root.pem")
    openssl(
        f"{new} -subj /O=Hospital/CN=Issuing -CA hospital/root.pem -CAkey hospital/root.key "
        "-keyout hospital/issuing.key -out hospital/issuing.pem"
    )


@pytest.mark.parametrize(("party", "other"), [("a", "coordinator"), ("coordinator", "a")])
def test_a_hospitals_own_authority_signs_through_an_intermediate(party, other, consortium):
    hospital_authority()
    Path("extensions").write_text("keyUsage=critical,digitalSignature\n")
    certificate = openssl(
        f"x509 -req -in {party}/request.pem -CA hospital/issuing.pem -CAkey hospital/issuing.key "
        "-days 60 -copy_extensions copy -extfile extensions"
    )
    chain = certificate + Path("hospital/issuing.pem").read_bytes()
    Path(party, "certificate.pem").write_bytes(chain)
    with Path(other, "authority.pem").open("ab") as authorities:
        authorities.write(Path("hospital/root.pem").read_bytes())

    purpose = "sslserver" if party == "coordinator" else "sslclient"
    assert_strictly_valid(party, purpose, "../hospital/root.pem")
    assert consortium.keys(f"show {other}/party.yaml").count("authority's fingerprint") == 2
    assert_connects(site_file("a"))
    if party == "a":
        assert_connects(site_file("b"))  # which the consortium's authority still vouches for


def test_the_files_of_625961c_connect_and_can_be_renewed(capfd):
    """Those certificates last for a year, after which only their renewal can be tested."""
    with tarfile.open(ROOT / "tests/fixtures/release-625961c.tar.xz") as archive:
        for member in archive:
            if found := re.search(r"trial/(?:sites/)?(\w+)/(\w+\.(?:pem|yaml))$", member.name):
                Path(found[1]).mkdir(exist_ok=True)
                name = found[2] if found[2].endswith(".pem") else "party.yaml"
                Path(found[1], name).write_bytes(archive.extractfile(member).read())
    consortium = Consortium(capfd)
    write_file("coordinator", address=consortium.address)
    stored = yaml.safe_load(Path("north/party.yaml").read_text())
    settings = {key: value for key, value in stored.items() if key in SiteEndpoint.model_fields}
    file = SiteEndpoint.model_validate(settings | {"address": consortium.address}, context="north")

    old = x509.load_pem_x509_certificate(file.certificate.read_bytes())
    if old.not_valid_before_utc < datetime.now(UTC) < old.not_valid_after_utc:
        assert_connects(file)
    private_keys = file.key.read_bytes(), file.mask_key.read_bytes()
    consortium.keys("authority ca")
    consortium.certify("coordinator", COORDINATOR)
    consortium.certify("north", "--site north")
    assert_connects(file)
    assert (file.key.read_bytes(), file.mask_key.read_bytes()) == private_keys
    assert "sites' fingerprint" in consortium.keys("show north/party.yaml")


def test_systemd_accepts_the_example_service_and_finds_it_hardened():
    unit = (ROOT / "examples/real_sites/fl-dp-site.service").read_text()
    assert "ExecStart=/opt/fl-dp/bin/fl-dp site " in unit
    path = Path("fl-dp-site.service").absolute()
    path.write_text(unit.replace("/opt/fl-dp/bin/fl-dp", sys.executable))  # it must exist
    verified = tool("systemd-analyze", "verify", path)
    assert path.name.encode() not in verified.stdout + verified.stderr  # an unknown key only warns
    tool("systemd-analyze", "security", "--offline=true", "--threshold=20", path)
    state = re.search(r"^StateDirectory=(.+)", unit, re.M)[1]
    assert f"\nEnvironment=XDG_STATE_HOME=%S/{state}/" in unit

"""The link between a coordinator and its sites, and what each says while it waits."""

import base64
import random
import shutil
import socket
import threading
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from fl_dp.errors import FlDpError
from fl_dp.network import keys
from fl_dp.network.certificates import Credentials
from fl_dp.network.diagnosis import why_unreachable
from fl_dp.network.transport import serve
from tests.network.ends import (
    Output,
    Proxy,
    Relay,
    asking,
    assert_connects,
    calling,
    listening,
    make_parties,
    site_file,
    write_file,
)
from tests.processes import free_port, wait_until


@pytest.fixture
def output(capfd):
    return Output(capfd)


@pytest.fixture
def port():
    return make_parties("ab")


@pytest.fixture
def reissue(port):
    """Put the parties under an authority that is kept, and give a way to set their dates."""
    authority = keys.Authority.new("kept")

    def reissue(folder, start_days=-1, end_days=365):
        request = keys.read_request(Path(folder, "request.pem"))
        model, now = authority.sign(request, keys.Party.named_in(request)), datetime.now(UTC)
        dates = now + timedelta(start_days), now + timedelta(end_days)
        builder = x509.CertificateBuilder(
            model.issuer, model.subject, model.public_key(), 1, *dates, list(model.extensions)
        )
        certificate = builder.sign(authority.key, SHA256())
        Path(folder, "draft.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
        Path(folder, "draft.pem").replace(Path(folder, "certificate.pem"))

    for folder in ("coordinator", "a", "b"):
        Path(folder, "authority.pem").write_bytes(authority.certificate.public_bytes(Encoding.PEM))
        reissue(folder)
    return reissue


def test_each_site_gets_its_own_bytes_whatever_their_length(port):
    draw = random.Random(0)
    with (
        listening() as link,
        calling(site_file("a"), lambda request: request[::-1]),
        calling(site_file("b"), lambda request: request * 2),
        closing(link),
    ):
        for length in (0, 1, 2**15, 2**16 - 1, 2**16, 2**16 + 1, 5_000_000):
            to_a, to_b = draw.randbytes(length), draw.randbytes(length)
            replies = asking(link, {"b": to_b, "a": to_a}).result(30)
            assert list(replies.items()) == [("b", to_b * 2), ("a", to_a[::-1])]


def test_a_site_stays_up_between_coordinators_and_is_greeted_by_each(port):
    heard = []
    with calling(site_file(), lambda request: heard.append(request) or b""):
        for study in (b"first", b"second"):
            with listening() as link:
                link.greeting = study
                for request in (b"1", b"2"):
                    asking(link, {"a": request}).result(30)
                link.tell(b"end")
    assert heard == [b"first", b"1", b"2", b"end", b"second", b"1", b"2", b"end"]


def test_telling_waits_neither_for_a_busy_site_nor_for_an_absent_one(port):
    heard, free = [], threading.Event()

    def answer(request):
        heard.append(request)
        if request == b"news":
            free.wait(30)
        return b""

    with listening() as link, calling(site_file(), answer), closing(link):
        asking(link, {"a": b"before"}).result(30)
        began = time.monotonic()
        for _ in range(100):
            link.tell(b"news")
        assert time.monotonic() - began < 2
        free.set()
        asking(link, {"a": b"after"}).result(30)
    assert heard == [b"before", b"news", b"after"]


@pytest.mark.slow
def test_a_message_arrives_although_it_takes_longer_than_the_timeout(port):
    """A slow link, scaled down: a ping behind the whole message would take twice the timeout."""
    message = random.Random(0).randbytes(4_000_000)
    with (
        Relay(port, rate=1e6) as relay,
        listening(timeout=2) as link,
        calling(site_file(address=relay.address, timeout=2), bytes),
        closing(link),
    ):
        assert asking(link, {"a": message}).result(40) == {"a": message}
        assert len(relay.arrivals) == 1


@pytest.mark.slow
def test_both_ends_notice_a_cut_cable_and_the_request_is_sent_again(port, output):
    heard = []

    def answer(request):
        heard.append(request)
        if heard == [b"terms", b"1"]:
            relay.vanish()
        return request

    with (
        Relay(port) as relay,
        listening(timeout=1) as link,
        calling(site_file(address=relay.address, timeout=3), answer),
        closing(link),
    ):
        link.greeting = b"terms"
        assert asking(link, {"a": b"1"}).result(30) == {"a": b"1"}
    assert heard == [b"terms", b"1", b"terms", b"1"]
    assert "Waiting for a. Its connection has ended." in output.text
    assert "The connection broke." in output.text


def test_a_site_that_works_for_longer_than_the_timeout_stays_connected(port, output):
    with (
        listening(timeout=1) as link,
        calling(site_file(timeout=1), lambda request: time.sleep(2.5) or request),
        closing(link),
    ):
        assert asking(link, {"a": b"1"}).result(30) == {"a": b"1"}
    assert output.text.count("Connected to the coordinator") == 1
    assert output.text.count("Waiting for a. It is connected, and is still working") == 1


def test_the_coordinator_says_once_whom_it_lacks_and_later_how_to_finish(port, output):
    with listening(timeout=1) as link:
        replies = asking(link, {"a": b"x"})
        output.wait_for("Ctrl-C and run the same command with --finish")
        time.sleep(1.1)
        with calling(site_file()), closing(link):
            assert replies.result(30) == {"a": b"X"}
    assert output.text.count("Waiting for a. It has not connected.") == 1
    assert output.text.count("--finish") == output.text.count("a has connected.") == 1


def test_a_site_says_once_that_nobody_listens(port, output):
    with calling(site_file()):
        output.wait_for("It has not started")
        time.sleep(1.5)
    assert len(output.text.splitlines()) == 1


@pytest.mark.slow
def test_a_sites_attempts_grow_rarer(port, output):
    with Relay(port) as relay, listening(sites=["b"]), calling(site_file(address=relay.address)):
        wait_until(lambda: len(relay.arrivals) >= 6, 30)
    pauses = np.diff(relay.arrivals)
    assert pauses[4] > 2.5 and pauses[4] > pauses[0] + 1
    assert output.text.count("a is not among the sites in the coordinator's file") == 1
    assert output.text.count("Turned away 'a'") == 1


def test_a_second_process_of_one_site_is_noticed(port, output):
    with listening() as link, calling(site_file()), calling(site_file()), closing(link):
        output.wait_for("Another process has connected as a")
        assert asking(link, {"a": b"x"}).result(30) == {"a": b"X"}


def assert_waits_because(reason, file, output):
    heard = []
    with listening() as link, calling(file, heard.append), closing(link):
        asking(link, {"a": b"secret"})
        output.wait_for(reason)
    assert not heard and "Connected" not in output.text


@pytest.mark.parametrize(
    ("swapped", "reason"),
    [
        (["certificate.pem", "key.pem"], "It does not accept the site's certificate"),
        (["authority.pem"], "Its certificate is from another authority"),
    ],
)
def test_neither_end_talks_to_a_stranger(swapped, reason, port, output):
    make_parties(under="other")
    for name in swapped:
        shutil.copy(f"other/a/{name}", "a")
    assert_waits_because(reason, site_file(), output)


def test_a_site_cannot_pose_as_the_coordinator(port, output):
    for name in ("certificate.pem", "key.pem"):
        shutil.copy(f"b/{name}", "coordinator")
    assert_waits_because("not meant for a server", site_file(server_name="b"), output)


def test_a_certificate_for_another_name_is_refused(port, output):
    assert_waits_because("not for the name other.test", site_file(server_name="other.test"), output)


@pytest.mark.parametrize(("days", "words"), [((-9, -2), "expired on"), ((2, 9), "not valid until")])
def test_a_party_names_its_own_certificates_dates(days, words, reissue, output):
    reissue("a", *days)
    with listening() as link, calling(site_file()), closing(link):
        output.wait_for(words)
        assert "a/certificate.pem" in output.text
        reissue("a")  # which takes effect without a restart
        assert asking(link, {"a": b"x"}).result(30) == {"a": b"X"}
    reissue("coordinator", *days)
    with pytest.raises(FlDpError, match=f"coordinator/certificate.pem (is )?{words}"):
        listening()


@pytest.mark.parametrize(("days", "words"), [((-9, -2), "has expired"), ((2, 9), "not valid yet")])
def test_a_site_names_the_dates_of_the_coordinators(days, words, reissue, output, monkeypatch):
    reissue("coordinator", *days)
    monkeypatch.setattr(Credentials, "date_fault", lambda _: "")  # as if its clock were wrong
    assert_waits_because(f"{words}, by this machine's clock", site_file(), output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("party", "words"),
    [("a", "Its certificate expired on"), ("coordinator", "The certificate of coordinator in")],
)
def test_the_coordinator_names_a_certificate_that_expires_in_a_study(
    party, words, port, reissue, output
):
    reissue(party, end_days=4 / 86_400)
    with Relay(port) as relay, listening(timeout=1) as link:
        with calling(site_file(address=relay.address, timeout=1)):
            asking(link, {"a": b"x"}).result(30)
            relay.vanish()
        asking(link, {"a": b"x"})
        output.wait_for(f"Waiting for a. {words}")


def test_both_ends_are_warned_once_some_weeks_ahead(reissue, output):
    assert_connects(site_file())
    assert "Warning" not in output.text
    reissue("a", end_days=20)
    reissue("coordinator", end_days=20)
    with calling(site_file()):
        output.wait_for("It has not started")
        with listening() as link:
            asking(link, {"a": b"x"}).result(30)
    for folder in ("a", "coordinator"):
        assert output.text.count(f" {folder}/certificate.pem expires on") == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"key": "../b/key.pem"}, "does not start with a certificate for the key"),
        ({"key": "certificate.pem"}, "is not a private key"),
        ({"authority": "request.pem"}, "is not a certificate"),
        ({"key": "../b/key.pem", "certificate": "../b/certificate.pem"}, "is for 'b'"),
        ({"address": "127.0.0.1"}, "HOST:PORT"),
        ({"address": "127.0.0.1:70000"}, "HOST:PORT"),
        ({"server_name": "hub.test:443"}, "without a port"),
        ({"proxy": "https://127.0.0.1:1"}, "give http://"),
        ({"proxy": "http://me:s%40cret@127.0.0.1:1"}, "has an @"),
        ({"peers": {"b": "ab" * 32, "c": "ab" * 32}}, "the same key"),
    ],
)
def test_a_file_that_cannot_work_is_an_error_at_the_start(changes, words, port):
    with pytest.raises(FlDpError, match=words):
        serve(site_file(**changes), bytes, lambda: True)


def test_a_port_that_is_taken_is_an_error(port):
    with listening(), pytest.raises(FlDpError, match=f"Cannot listen on 127.0.0.1:{port}"):
        listening()


def test_listening_dialling_and_the_certificates_name_are_separate(reissue):
    keys.make_request(Path("coordinator"), keys.Party.coordinator(["hub.test"]))
    reissue("coordinator")
    with Relay(inner := free_port()) as relay:
        write_file("coordinator", address=relay.address, listen=f"127.0.0.1:{inner}")
        assert_connects(site_file(address=relay.address, server_name="hub.test"))


def test_a_site_uses_the_proxy_that_it_names_whatever_the_environment_says(port, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Proxy(port) as proxy:
        assert_connects(site_file(proxy=f"http://me:s%2Fcret@{proxy.address}"))
    assert proxy.heads[0].startswith(f"CONNECT 127.0.0.1:{port} ")
    assert f"Basic {base64.b64encode(b'me:s/cret').decode()}" in proxy.heads[0]


def test_a_site_takes_no_proxy_from_the_environment(port, monkeypatch):
    monkeypatch.delenv("no_proxy")
    with Proxy(port) as proxy:
        for variable in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(variable, f"http://{proxy.address}")
        assert_connects(site_file())
    assert not proxy.arrivals


@pytest.mark.parametrize(
    ("status", "reason"),
    [(403, "must allow CONNECT"), (407, "user and password"), (502, "cannot reach it")],
)
def test_a_proxy_that_refuses_is_named_without_its_password(status, reason, port, output):
    with Proxy(port, status) as proxy:
        assert_waits_because(reason, site_file(proxy=f"http://me:hush@{proxy.address}"), output)
    assert f"The proxy {proxy.address}" in output.text and "hush" not in output.text


def test_a_proxy_that_is_down_is_not_bypassed(port, output):
    file = site_file(proxy=f"http://127.0.0.1:{free_port()}")
    assert_waits_because("cannot be reached", file, output)


def test_another_program_on_the_port_is_named(port):
    with Relay(free_port()) as leads_nowhere:
        assert "does not complete TLS" in why_unreachable(site_file(address=leads_nowhere.address))


def test_a_name_that_is_not_found_is_named_with_the_proxy_that_was_not_used(port, monkeypatch):
    def not_found(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", not_found)
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    reason = why_unreachable(site_file(address="hub.test:443"))
    assert reason.startswith("The name hub.test was not found. $https_proxy is not used")

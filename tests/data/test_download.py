import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pandas as pd
import pytest

from fl_dp.data.reading.download import Remote, read_each
from fl_dp.errors import StoppedError, UnavailableError

pytestmark = pytest.mark.usefixtures("empty_cache")
CONTENT = b"a,b\n" + b"1,2\n" * 5000
DIGEST = hashlib.sha256(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(404 if self.path == "/gone" else 200)
        body = b"\n<!DOCTYPE html><title>Blocked</title>" if self.path == "/page" else CONTENT
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1000] if self.path == "/cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_fetched_once(server):
    remote = Remote("toy", "toy.csv", f"{server.url}/toy", DIGEST)
    assert [len(remote.read(None, pd.read_csv)) for _ in range(2)] == [5000, 5000]
    assert server.requests == 1


@pytest.mark.parametrize(
    ("path", "digest", "cause"),
    [("/cut", None, "failed"), ("/gone", DIGEST, "failed"), ("/toy", "0" * 64, "wrong checksum")],
)
def test_a_bad_download_is_not_kept_and_says_what_to_do(server, empty_cache, path, digest, cause):
    with pytest.raises(UnavailableError, match=f"{cause}.*{server.url}{path}.*dataset.path"):
        Remote("toy", "toy.csv", server.url + path, digest).read(None, pd.read_csv)
    assert not list(empty_cache.iterdir())


def test_several_files_are_checked_by_md5_or_found_in_a_folder(server, tmp_path):
    md5 = f"md5:{hashlib.md5(CONTENT).hexdigest()}"
    remotes = [Remote("toy", name, f"{server.url}/toy", md5) for name in ("a.csv", "b.csv.gz")]
    assert read_each(remotes, None, Path.read_bytes) == [CONTENT] * 2
    Path("a.csv").write_text("first")
    with pytest.raises(UnavailableError, match=r"b\.csv\.gz cannot be read.*dataset.path=FOLDER"):
        read_each(remotes, ".", Path.read_text)
    Path("b.csv").write_text("unpacked")
    assert read_each(remotes, ".", Path.read_text) == ["first", "unpacked"]


def test_a_download_of_the_wrong_shape_is_not_kept(server, empty_cache):
    with pytest.raises(UnavailableError, match="cannot be read"):
        Remote("toy", "toy.csv", f"{server.url}/toy", None).read(None, pd.read_parquet)
    assert not list(empty_cache.iterdir())


def test_a_file_that_passed_its_checksum_is_kept_when_it_cannot_be_read(server):
    remote = Remote("toy", "toy.csv", f"{server.url}/toy", DIGEST)
    with pytest.raises(UnavailableError, match="cannot be read"):
        remote.read(None, pd.read_parquet)
    assert remote.read(None, Path.read_bytes) == CONTENT and server.requests == 1


@pytest.mark.parametrize("digest", [DIGEST, None])
def test_a_lack_of_memory_is_not_blamed_on_the_file(server, digest):
    def parse(_):
        raise MemoryError

    remote = Remote("toy", "toy.csv", f"{server.url}/toy", digest)
    with pytest.raises(StoppedError, match=r"dataset=toy: .*memory"):
        remote.read(None, parse)
    assert remote.read(None, Path.read_bytes) == CONTENT and server.requests == 1


def test_a_damaged_copy_is_fetched_again(server, empty_cache):
    remote = Remote("toy", "toy.csv", f"{server.url}/toy", DIGEST)
    remote.read(None, Path.read_bytes)
    (empty_cache / "toy.csv").write_bytes(CONTENT[:100])
    assert remote.read(None, Path.read_bytes) == CONTENT


@pytest.mark.parametrize("proxy", ["http://127.0.0.1:{}x", "nonsense://127.0.0.1:{}"])
def test_a_proxy_that_is_set_wrongly_is_no_wrong_checksum(server, monkeypatch, proxy):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", proxy.format(server.server_port))
    with pytest.raises(UnavailableError, match=r"the download failed .*proxy"):
        Remote("toy", "toy.csv", f"{server.url}/toy", DIGEST).read(None, pd.read_csv)


@pytest.mark.parametrize("digest", [DIGEST, None])
def test_a_web_page_in_place_of_the_file_is_named_and_not_kept(server, empty_cache, digest):
    with pytest.raises(UnavailableError, match=r"a web page .*proxy"):
        Remote("toy", "toy.csv", f"{server.url}/page", digest).read(None, pd.read_csv)
    assert not list(empty_cache.iterdir())

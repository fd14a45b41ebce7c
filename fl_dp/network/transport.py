"""The network: one gRPC stream of bytes for each site, over TLS with a certificate at each end.

A site calls the coordinator, which then sends requests down the stream and gets one reply to each.
No message can carry code, since the transport gives the bytes no meaning.

Pings notice an end that has vanished, but a ping waits behind all that was sent before it. So a
message goes in pieces, and a fixed window limits what is on its way. However long the message is,
a ping then waits for no more than one window, even where the link would buffer everything.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Condition, Lock

os.environ.setdefault("GRPC_VERBOSITY", "none")  # it is read on import
os.environ["no_grpc_proxy"] = ""  # noqa: SIM112 (or `no_proxy` would overrule a site's file)

import grpc

from fl_dp.errors import FlDpError, StoppedError
from fl_dp.network.certificates import Credentials, date_fault, read_certificates
from fl_dp.network.diagnosis import why_unreachable
from fl_dp.network.endpoint import CoordinatorFile, Endpoint, SiteEndpoint
from fl_dp.terminal import say, warn

_SERVICE, _METHOD = "fl_dp.Coordinator", "Join"
_MORE, _LAST = b"+", b"."  # the first byte of a piece says whether its message goes on
_PIECE_BYTES = 2**16
_WINDOW_BYTES = 2**18  # which a link of 60 kB/s takes four seconds to carry
_MOST_BYTES = 2**28  # in a message

_PATIENCE_SECONDS = 5.0  # before the coordinator says who is away, or closes on a silent site
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 10.0  # between a site's attempts to connect
_PAUSE_GROWTH = 1.5


def _options(file: Endpoint) -> list[tuple[str, int | str]]:
    """Return the options of gRPC that both ends set."""
    timeout_ms = round(1000 * file.timeout)
    return [
        ("grpc.http2.bdp_probe", 0),  # it would widen the window to fill the link's buffers
        ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
        ("grpc.keepalive_time_ms", timeout_ms // 4),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),  # no limit
        ("grpc.http2.max_ping_strikes", 0),  # the other end may have a shorter timeout
    ]


def _pieces(message: bytes) -> Iterator[bytes]:
    """Cut a message into pieces. An empty message is one piece."""
    for start in range(0, max(len(message), 1), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        yield (_MORE if end < len(message) else _LAST) + message[start:end]


def _messages(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Put pieces together into messages, until the stream ends or a message is too long."""
    message = bytearray()
    for piece in pieces:
        message += piece[1:]
        if len(message) > _MOST_BYTES:
            warn(f"A message of over {_MOST_BYTES:,} bytes ended a connection.", kept=False)
            return
        if piece[:1] == _LAST:
            yield bytes(message)
            message.clear()


@dataclass
class _Call:
    """A request to one site, and its reply once that has come."""

    request: bytes
    reply: bytes | None = None


@dataclass(eq=False)
class _Connection:
    """One stream to a site. A site that connects again gets another."""

    context: grpc.ServicerContext
    changed: Condition  # wakes the thread that serves this stream
    calls: deque[_Call] = field(default_factory=deque)  # those not yet answered, in order
    greeted: bool = False
    ended: bool = False

    def send(self, request: bytes) -> _Call:
        """Queue a request. The caller holds the link's lock."""
        call = _Call(request)
        self.calls.append(call)
        self.changed.notify()
        return call

    def end(self) -> None:
        """Have the stream's thread stop. The caller holds the link's lock."""
        self.ended = True
        self.changed.notify()


class GrpcLink:
    """The coordinator's end of the network, which sends requests to the sites that call it.

    A site is known by the common name in its certificate. `greeting` is a request that precedes
    the first exchange on each new connection, so that a site which has restarted catches up.
    """

    def __init__(self, file: CoordinatorFile) -> None:
        self.greeting = b""
        self._file = file
        self._credentials = Credentials.read(file)
        if fault := self._credentials.date_fault():
            raise FlDpError(fault)
        warn(self._credentials.expiry_warning(), kept=False)

        self._lock = Lock()  # guards all that follows, and every connection
        self._changed = Condition(self._lock)
        self._open = True
        self._connections: dict[str, _Connection] = {}
        self._last_certificates: dict[str, bytes] = {}  # of the sites that have ever connected
        self._said: dict[str, set[str]] = {}  # about each name, since it last connected

        options = [*_options(file), ("grpc.so_reuseport", 0)]
        self._server = grpc.server(ThreadPoolExecutor(2 * len(file.sites) + 4), options=options)
        methods = {_METHOD: grpc.stream_stream_rpc_method_handler(self._serve_site)}
        handler = grpc.method_handlers_generic_handler(_SERVICE, methods)
        self._server.add_generic_rpc_handlers([handler])
        tls = grpc.ssl_server_credentials(
            [(self._credentials.key, self._credentials.chain)],
            self._credentials.authorities,
            require_client_auth=True,
        )
        try:
            self._server.add_secure_port(file.listen_address, tls)
        except RuntimeError as error:
            raise FlDpError(
                f"Cannot listen on {file.listen_address}. It is in use, or is not this machine's. "
                "If the sites dial another address than it has here, set `listen` in its file."
            ) from error
        self._server.start()

    def exchange(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        """Send each site its request, all at once, and wait without limit for their replies.

        A request is sent again if the site's connection breaks before the reply has come.
        """
        began = time.monotonic()
        sent: dict[str, tuple[_Connection, _Call]] = {}
        replies: dict[str, bytes] = {}
        with self._lock:
            while self._open:
                for site in sorted(requests.keys() - replies.keys()):
                    sent_on, call = sent.get(site, (None, None))
                    connection = self._connections.get(site)
                    if call and call.reply is not None:
                        replies[site] = call.reply
                    elif connection and connection is not sent_on:
                        sent[site] = connection, self._ask(connection, requests[site])
                    else:
                        self._explain_wait(site, time.monotonic() - began)
                if len(replies) == len(requests):
                    return {site: replies[site] for site in requests}
                self._changed.wait(0.5)
        raise StoppedError("The coordinator stopped listening before every site had answered.")

    def tell(self, request: bytes) -> None:
        """Queue a request for the sites that are connected, and return without their replies.

        A site gets it before any later request. It is not queued twice in a row for a busy site.
        """
        with self._lock:
            for connection in self._connections.values():
                if not connection.calls or connection.calls[-1].request != request:
                    connection.send(request)

    def close(self) -> None:
        """Give the sites a few seconds to take what they were told, and stop listening."""

        def delivered() -> bool:
            return not any(connection.calls for connection in self._connections.values())

        with self._lock:
            self._open = False
            try:
                self._changed.wait_for(delivered, _PATIENCE_SECONDS)
            finally:  # after a second Ctrl-C too, since Python waits for these threads at exit
                for connection in self._connections.values():
                    connection.end()
                self._changed.notify_all()
        self._server.stop(0.5).wait()

    def _ask(self, connection: _Connection, request: bytes) -> _Call:
        """Queue a request, after the greeting if it is the connection's first."""
        if not connection.greeted and self.greeting not in (b"", request):
            connection.send(self.greeting)
        connection.greeted = True
        return connection.send(request)

    def _serve_site(
        self, pieces: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        """Send a site the requests that are queued for it, one at a time, and keep its replies."""
        site, connection = self._admit(context)
        replies = _messages(pieces)
        try:
            yield from _pieces(b"")  # tells the site that it is admitted
            while call := self._next_call(connection):
                yield from _pieces(call.request)
                reply = None
                with suppress(grpc.RpcError):
                    reply = next(replies, None)
                if reply is None:
                    return
                with self._lock:
                    call.reply = reply
                    connection.calls.popleft()
                    self._changed.notify_all()
            if self._open:
                context.set_code(grpc.StatusCode.ALREADY_EXISTS)
        finally:
            self._forget(site, connection)

    def _admit(self, context: grpc.ServicerContext) -> tuple[str, _Connection]:
        """Record a new connection in place of any earlier one, if it is from one of the sites."""
        peer = context.auth_context()
        site = b"".join(peer.get("x509_common_name", ())).decode(errors="replace")
        with self._lock:
            if site not in self._file.sites:
                self._say_once(site, f"Turned away {site!r}, which is not among the sites.")
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "not among the sites")
            if not self._open:
                context.abort(grpc.StatusCode.UNAVAILABLE, "it is stopping")
            if earlier := self._connections.get(site):
                earlier.end()
                if earlier.calls:  # its thread waits for a reply that may never come
                    earlier.context.cancel()
            connection = self._connections[site] = _Connection(context, Condition(self._lock))
            self._last_certificates[site] = b"".join(peer["x509_pem_cert"])
            if self._said.pop(site, None):
                say(f"{site} has connected.")
            self._changed.notify_all()
        if not context.add_callback(lambda: self._forget(site, connection)):
            self._forget(site, connection)  # the stream has ended already
        return site, connection

    def _next_call(self, connection: _Connection) -> _Call | None:
        """Wait for a connection's next request. There is none once the connection has ended."""
        with self._lock:
            connection.changed.wait_for(lambda: connection.calls or connection.ended)
            return None if connection.ended else connection.calls[0]

    def _forget(self, site: str, connection: _Connection) -> None:
        """End a connection, and forget it unless a newer one has replaced it."""
        with self._lock:
            connection.end()
            if self._connections.get(site) is connection:
                del self._connections[site]
            self._changed.notify_all()

    def _explain_wait(self, site: str, seconds: float) -> None:
        """Say why a site has not answered, once that has taken long enough to be worth saying."""
        timeout = self._file.timeout
        if site in self._connections:
            if seconds > timeout / 2:
                reason = "It is connected, and is still working or its link is slow."
                self._say_once(site, f"Waiting for {site}. {reason}")
        elif seconds > min(_PATIENCE_SECONDS, timeout / 2):
            self._say_once(site, f"Waiting for {site}. {self._why_away(site)}")
            if seconds > timeout:
                self._say_once(
                    site,
                    f"If {site} will not come back, press Ctrl-C and run the same command with "
                    "--finish, which keeps the rounds done so far.",
                )

    def _why_away(self, site: str) -> str:
        """Say what is known here of an absent site. gRPC does not report a failed handshake."""
        if fault := self._credentials.date_fault():
            return f"{fault} Then start the coordinator again."
        if site not in self._last_certificates:
            return "It has not connected. If it is running, its own output says why."
        certificate = read_certificates(self._last_certificates[site], site)[0]
        fault = date_fault(certificate)
        return f"Its certificate {fault}." if fault else "Its connection has ended."

    def _say_once(self, name: str, text: str) -> None:
        said = self._said.setdefault(name, set())
        if text not in said:
            said.add(text)
            say(text)


def serve(file: SiteEndpoint, answer: Callable[[bytes], bytes], done: Callable[[], bool]) -> None:
    """Run a site's end of the network, replying to each request with `answer(request)`.

    The site listens on no port. It calls the coordinator, and calls again whenever the connection
    ends, until `done()` is true. Each attempt reads the certificates anew, so a renewed one needs
    no restart.
    """
    Credentials.read(file)  # at the start, a file that cannot be used is an error
    caller = _Caller(file, answer)
    while not done():
        reason = caller.attempt()
        if done():
            return
        caller.report(reason)
        resume = time.monotonic() + caller.next_pause()
        while time.monotonic() < resume and not done():
            time.sleep(0.1)


class _Caller:
    """A site's attempts to connect, with what it has said about them and how long it pauses."""

    def __init__(self, file: SiteEndpoint, answer: Callable[[bytes], bytes]) -> None:
        self._file, self._answer = file, answer
        self._pause = _FIRST_PAUSE_SECONDS
        self._reasons: set[str] = set()  # that it has given since it was last connected
        self._warning = ""
        self._unexplained_failures = 0

    def attempt(self) -> str:
        """Connect and answer until the connection ends. Return why, if that is worth saying."""
        file = self._file
        try:
            credentials = Credentials.read(file)
        except FlDpError as error:
            return str(error)
        if fault := credentials.date_fault():
            return fault
        if (warning := credentials.expiry_warning()) != self._warning:
            self._warning = warning
            warn(warning, kept=False)

        admitted = False
        replies: SimpleQueue[bytes | None] = SimpleQueue()
        try:
            with self._channel(credentials) as channel:
                join = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
                for request in _messages(join(iter(replies.get, None))):
                    if admitted:
                        for piece in _pieces(self._answer(request)):
                            replies.put(piece)
                    else:
                        admitted = True
                        self._note_admission()
        except grpc.RpcError as error:
            return self._explain(error, admitted)
        finally:
            replies.put(None)
        return ""

    def report(self, reason: str) -> None:
        """Say why the site waits, unless it has said so already."""
        if reason and reason not in self._reasons:
            self._reasons.add(reason)
            say(f"Waiting for the coordinator at {self._file.address}. {reason}")

    def next_pause(self) -> float:
        """Return the seconds to wait before the next attempt, which grow with each failure."""
        pause = self._pause
        self._pause = min(_PAUSE_GROWTH * pause, _LONGEST_PAUSE_SECONDS)
        return pause

    def _channel(self, credentials: Credentials) -> grpc.Channel:
        file = self._file
        options = [
            *_options(file),
            ("grpc.ssl_target_name_override", file.expected_name),
            ("grpc.enable_http_proxy", int(bool(file.proxy))),  # never the environment's
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.service_config_disable_resolution", 1),  # DNS has no say in the options
        ]
        if file.proxy:
            options.append(("grpc.http_proxy", file.proxy))
        tls = grpc.ssl_channel_credentials(
            credentials.authorities, credentials.key, credentials.chain
        )
        return grpc.secure_channel(f"dns:///{file.address}", tls, options)

    def _note_admission(self) -> None:
        say(f"Connected to the coordinator at {self._file.address}.")
        self._pause = _FIRST_PAUSE_SECONDS
        self._reasons.clear()
        self._unexplained_failures = 0

    def _explain(self, error: grpc.RpcError, admitted: bool) -> str:
        """Say in plain words why a call has failed."""
        name = self._file.name
        if error.code() == grpc.StatusCode.PERMISSION_DENIED:
            return f"{name} is not among the sites in the coordinator's file."
        if error.code() == grpc.StatusCode.ALREADY_EXISTS:
            self._pause = _LONGEST_PAUSE_SECONDS
            return f"Another process has connected as {name}. Stop one of the two."
        if admitted:
            return "The connection broke."
        if reason := why_unreachable(self._file):
            return reason
        # The first time, the coordinator has most likely started between the call and the probe.
        self._unexplained_failures += 1
        if self._unexplained_failures == 1:
            return ""
        return (
            f"It accepts TLS, but the call fails ({error.code().name}). It may be another "
            "program, or another version of fl_dp."
        )

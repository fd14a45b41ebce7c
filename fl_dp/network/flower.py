"""The network: Flower's bidirectional gRPC service, over TLS with a certificate at each end.

This service carries arrays and plain values. Flower's SuperLink is not used, since it sends an app
for the nodes to install and run, and this one has no message that could.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from threading import Condition
from typing import Any

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # both are read on import
os.environ.setdefault("GRPC_VERBOSITY", "none")

import grpc
from flwr.common import FitIns, Parameters
from flwr.proto.transport_pb2 import ClientMessage
from flwr.proto.transport_pb2_grpc import FlowerServiceStub, add_FlowerServiceServicer_to_server
from flwr.server.superlink.fleet.grpc_bidi.flower_service_servicer import FlowerServiceServicer
from flwr.server.superlink.fleet.grpc_bidi.grpc_bridge import GrpcBridgeClosed
from flwr.server.superlink.fleet.grpc_bidi.grpc_client_proxy import GrpcClientProxy

from fl_dp.errors import FlDpError
from fl_dp.network.endpoint import CoordinatorFile, Endpoint
from fl_dp.terminal import say

_GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", 2**28),
    ("grpc.keepalive_time_ms", 30_000),  # so that an end that has vanished is noticed
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.so_reuseport", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_PATIENCE_SECONDS = 5.0  # after which the coordinator says whom it waits for, or `tell` goes on
_RETRY_SECONDS = 0.5  # between a site's attempts to connect


class FlowerLink:
    """The coordinator's end of the network, which sends requests to the sites that call it.

    It stands in for both Flower's servicer (`Join`) and its client manager (`register` and
    `unregister`). A site is known by the common name in its certificate. `greeting` is a request
    that a site is sent first on each new connection, so that one which has restarted catches up.
    """

    def __init__(self, file: CoordinatorFile) -> None:
        self.greeting = b""
        self._sites = file.sites
        self._open = True
        self._proxies: dict[str, GrpcClientProxy] = {}  # each site's current connection
        self._greeted: dict[str, GrpcClientProxy] = {}  # the connection that it was last greeted on
        self._changed = Condition()
        self._pool = ThreadPoolExecutor(len(file.sites))
        self._server = grpc.server(
            ThreadPoolExecutor(2 * len(file.sites) + 4), options=_GRPC_OPTIONS
        )
        add_FlowerServiceServicer_to_server(self, self._server)  # type: ignore[arg-type]
        key_and_certificate = [(file.key.read_bytes(), file.certificate.read_bytes())]
        credentials = grpc.ssl_server_credentials(
            key_and_certificate, file.authority.read_bytes(), require_client_auth=True
        )
        try:
            self.port = self._server.add_secure_port(file.address, credentials)
        except RuntimeError as error:
            raise FlDpError(
                f"Cannot listen on {file.address}. It is in use or not this machine's, or the key "
                "does not fit the certificate."
            ) from error
        self._server.start()

    def close(self) -> None:
        """Stop listening, and release the threads that are waiting for a site."""
        with self._changed:
            self._open = False
            self._changed.notify_all()
        self._server.stop(0.2).wait()
        self._pool.shutdown()

    def Join(self, requests: Iterator[Any], context: Any) -> Iterator[Any]:
        """Serve one site's connection, if its certificate names one of the coordinator's sites."""
        name = b"".join(context.auth_context().get("x509_common_name", ())).decode()
        if name not in self._sites:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, f"{name} is not among its sites")
        servicer = FlowerServiceServicer(
            self,  # type: ignore[arg-type]
            grpc_client_proxy_factory=lambda _, bridge: GrpcClientProxy(name, bridge),
        )
        with suppress(GrpcBridgeClosed, grpc.RpcError):
            yield from servicer.Join(requests, context)

    def register(self, proxy: GrpcClientProxy) -> bool:
        """Record a site's new connection, and close any earlier one. Flower calls this."""
        with self._changed:
            if earlier := self._proxies.get(proxy.cid):
                earlier.bridge.close()
            self._proxies[proxy.cid] = proxy
            self._changed.notify_all()
        return True

    def unregister(self, proxy: GrpcClientProxy) -> None:
        """Forget a connection that has ended, unless a newer one has already replaced it."""
        with self._changed:
            if self._proxies.get(proxy.cid) is proxy:
                del self._proxies[proxy.cid]

    def exchange(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        """Send each site its request, all at once, and wait without limit for their replies."""
        replies = {
            site: self._pool.submit(self._ask, site, request) for site, request in requests.items()
        }
        return {site: reply.result() for site, reply in replies.items()}

    def tell(self, request: bytes) -> None:
        """Send a request to the sites that are connected, without waiting for any that is not."""
        sent: list[Future] = [
            self._pool.submit(_send, proxy, request) for proxy in list(self._proxies.values())
        ]
        for reply in sent:
            with suppress(GrpcBridgeClosed, TimeoutError):
                reply.result(_PATIENCE_SECONDS)

    def _ask(self, site: str, request: bytes) -> bytes:
        """Get a site's reply to a request, which is sent again if the connection breaks.

        The reply is empty if the link is closed first.
        """
        while proxy := self._wait_for_site(site):
            try:
                if self._greeted.get(site) is not proxy and self.greeting not in (b"", request):
                    _send(proxy, self.greeting)
                self._greeted[site] = proxy
                return _send(proxy, request)
            except GrpcBridgeClosed:
                self.unregister(proxy)
        return b""

    def _wait_for_site(self, site: str) -> GrpcClientProxy | None:
        """Wait until a site is connected and return its proxy, or None if the link is closed."""

        def ready() -> bool:
            return site in self._proxies or not self._open

        with self._changed:
            if not self._changed.wait_for(ready, _PATIENCE_SECONDS):
                say(f"Waiting for {site}.")
                self._changed.wait_for(ready)
            return self._proxies[site] if self._open else None


def _send(proxy: GrpcClientProxy, request: bytes) -> bytes:
    """Send bytes to a site inside Flower's `fit` message, and return the bytes of its reply."""
    reply = proxy.fit(FitIns(Parameters([request], "fl_dp"), {}), None, None)
    return b"".join(reply.parameters.tensors)


def serve(file: Endpoint, answer: Callable[[bytes], bytes], done: Callable[[], bool]) -> None:
    """Run a site's end of the network, replying to each request with `answer(request)`.

    The site listens on no port. It calls the coordinator, and calls again whenever the connection
    ends, until `done()` is true.
    """
    pems = (path.read_bytes() for path in (file.authority, file.key, file.certificate))
    credentials = grpc.ssl_channel_credentials(*pems)
    last_error = ""  # so that a failure is reported once, and not at every attempt
    while not done():
        replies: SimpleQueue[ClientMessage | None] = SimpleQueue()
        try:
            with grpc.secure_channel(file.address, credentials, _GRPC_OPTIONS) as channel:
                for request in FlowerServiceStub(channel).Join(iter(replies.get, None)):
                    last_error = ""
                    reply = ClientMessage()
                    content = b"".join(request.fit_ins.parameters.tensors)
                    reply.fit_res.parameters.tensors.append(answer(content))
                    replies.put(reply)
        except grpc.RpcError as error:
            if not done() and error.details() != last_error:
                last_error = error.details()
                why = (
                    "It has not started yet." if "Connection refused" in last_error else last_error
                )
                say(f"Waiting for the coordinator at {file.address}. {why}")
        finally:
            replies.put(None)
        if not done():
            time.sleep(_RETRY_SECONDS)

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
from typing import Any, cast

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
from fl_dp.network.files import CoordinatorFile, Endpoint
from fl_dp.terminal import say

_OPTIONS = [
    ("grpc.max_receive_message_length", 2**28),
    ("grpc.keepalive_time_ms", 30_000),  # so that an end that has vanished is noticed
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.so_reuseport", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_PATIENCE, _PAUSE = 5.0, 0.5  # seconds: before it says whom it waits for; between attempts


class FlowerLink:
    """The coordinator's end. It is Flower's servicer and its manager of clients.

    A site goes by the common name in its certificate.
    """

    def __init__(self, file: CoordinatorFile) -> None:
        self.greeting, self._sites, self._open = b"", file.sites, True
        self._proxies: dict[str, GrpcClientProxy] = {}
        self._greeted: dict[str, GrpcClientProxy] = {}
        self._changed, self._pool = Condition(), ThreadPoolExecutor(len(file.sites))
        self._server = grpc.server(ThreadPoolExecutor(2 * len(file.sites) + 4), options=_OPTIONS)
        add_FlowerServiceServicer_to_server(cast(Any, self), self._server)
        own = [(file.key.read_bytes(), file.certificate.read_bytes())]
        credentials = grpc.ssl_server_credentials(own, file.authority.read_bytes(), True)
        try:
            self.port = self._server.add_secure_port(file.address, credentials)
        except RuntimeError as error:
            raise FlDpError(
                f"Cannot listen on {file.address}. It is in use or not this machine's, or the key "
                "does not fit the certificate."
            ) from error
        self._server.start()

    def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify_all()
        self._server.stop(0.2).wait()
        self._pool.shutdown()

    def Join(self, requests: Iterator[Any], context: Any) -> Iterator[Any]:
        name = b"".join(context.auth_context().get("x509_common_name", ())).decode()
        if name not in self._sites:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, f"{name} is not among its sites")
        servicer = FlowerServiceServicer(
            cast(Any, self),
            grpc_client_proxy_factory=lambda _, bridge: GrpcClientProxy(name, bridge),
        )
        with suppress(GrpcBridgeClosed, grpc.RpcError):
            yield from servicer.Join(requests, context)

    def register(self, proxy: GrpcClientProxy) -> bool:
        with self._changed:
            if earlier := self._proxies.get(proxy.cid):
                earlier.bridge.close()
            self._proxies[proxy.cid] = proxy
            self._changed.notify_all()
        return True

    def unregister(self, proxy: GrpcClientProxy) -> None:
        with self._changed:
            if self._proxies.get(proxy.cid) is proxy:
                del self._proxies[proxy.cid]

    def exchange(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        asked = {site: self._pool.submit(self._ask, site, own) for site, own in requests.items()}
        return {site: answer.result() for site, answer in asked.items()}

    def tell(self, request: bytes) -> None:
        """To the sites that are connected, without waiting for any that is not."""
        sent: list[Future] = [
            self._pool.submit(_send, p, request) for p in list(self._proxies.values())
        ]
        for each in sent:
            with suppress(GrpcBridgeClosed, TimeoutError):
                each.result(_PATIENCE)

    def _ask(self, site: str, request: bytes) -> bytes:
        while proxy := self._connected(site):
            try:
                if self._greeted.get(site) is not proxy and self.greeting not in (b"", request):
                    _send(proxy, self.greeting)
                self._greeted[site] = proxy
                return _send(proxy, request)
            except GrpcBridgeClosed:
                self.unregister(proxy)
        return b""

    def _connected(self, site: str) -> GrpcClientProxy | None:
        def ready() -> bool:
            return site in self._proxies or not self._open

        with self._changed:
            if not self._changed.wait_for(ready, _PATIENCE):
                say(f"Waiting for {site}.")
                self._changed.wait_for(ready)
            return self._proxies[site] if self._open else None


def _send(proxy: GrpcClientProxy, request: bytes) -> bytes:
    reply = proxy.fit(FitIns(Parameters([request], "fl_dp"), {}), None, None)
    return b"".join(reply.parameters.tensors)


def serve(file: Endpoint, answer: Callable[[bytes], bytes], done: Callable[[], bool]) -> None:
    """A site's end. It listens on no port, and calls the coordinator until it is `done`."""
    pems = (each.read_bytes() for each in (file.authority, file.key, file.certificate))
    credentials, told = grpc.ssl_channel_credentials(*pems), ""
    while not done():
        replies: SimpleQueue[ClientMessage | None] = SimpleQueue()
        try:
            with grpc.secure_channel(file.address, credentials, _OPTIONS) as channel:
                for request in FlowerServiceStub(channel).Join(iter(replies.get, None)):
                    reply, told = ClientMessage(), ""
                    content = b"".join(request.fit_ins.parameters.tensors)
                    reply.fit_res.parameters.tensors.append(answer(content))
                    replies.put(reply)
        except grpc.RpcError as error:
            if not done() and told != (told := error.details()):
                why = "It has not started yet." if "Connection refused" in told else told
                say(f"Waiting for the coordinator at {file.address}. {why}")
        finally:
            replies.put(None)
        time.sleep(_PAUSE * (not done()))

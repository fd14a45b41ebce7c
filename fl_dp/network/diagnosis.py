"""Finds out why a site cannot reach its coordinator.

gRPC reports most such failures alike, in words that change between its versions. So after a failed
call the site takes the same steps again with Python's own sockets, and sees which one fails. It
sends no message on that connection.
"""

import base64
import os
import socket
import ssl
from urllib.parse import SplitResult, unquote, urlsplit

from fl_dp.network.endpoint import SiteEndpoint, host_and_port

_STEP_SECONDS = 10.0
_PROXY_VARIABLES = "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "grpc_proxy"

# OpenSSL's numbers for the ways in which a certificate can fail its check.
_NOT_YET_VALID, _EXPIRED, _WRONG_PURPOSE, _WRONG_HOST, _WRONG_IP_ADDRESS = 9, 10, 26, 62, 64


class _StepError(Exception):
    """A step of connecting has failed. The text says why, to the site's operator."""


def why_unreachable(file: SiteEndpoint) -> str:
    """Say why no connection to the coordinator can be made, or nothing if one can."""
    try:
        with _through_proxy(file, urlsplit(file.proxy)) if file.proxy else _direct(file) as link:
            _shake_hands(file, link)
    except _StepError as error:
        return str(error)
    return ""


def _direct(file: SiteEndpoint) -> socket.socket:
    try:
        return socket.create_connection(host_and_port(file.address), _STEP_SECONDS)
    except ConnectionRefusedError:
        raise _StepError("It has not started, or listens on another address.") from None
    except (OSError, UnicodeError) as error:
        reason = _why_no_connection(error, host_and_port(file.address)[0])
        if variable := next((name for name in _PROXY_VARIABLES if os.environ.get(name)), None):
            reason += f" ${variable} is not used; to use a proxy, set `proxy` in the site's file."
        raise _StepError(reason) from None


def _why_no_connection(error: Exception, host: str) -> str:
    if isinstance(error, socket.gaierror | UnicodeError):
        return f"The name {host} was not found."
    if isinstance(error, TimeoutError):
        return f"{host} does not answer. It may be switched off, or a firewall may be in the way."
    return f"The connection to {host} failed: {getattr(error, 'strerror', None) or error}."


def _through_proxy(file: SiteEndpoint, proxy: SplitResult) -> socket.socket:
    """Ask the proxy for a tunnel to the coordinator. No error shows the proxy's password."""
    host = str(proxy.hostname)
    about = f"The proxy {proxy.netloc.rpartition('@')[2]}"
    lines = [f"CONNECT {file.address} HTTP/1.1", f"Host: {file.address}"]
    if proxy.username:
        login = unquote(proxy.netloc.rpartition("@")[0]).encode()
        lines.append(f"Proxy-Authorization: Basic {base64.b64encode(login).decode()}")
    try:
        link = socket.create_connection((host, proxy.port), _STEP_SECONDS)
    except (OSError, UnicodeError) as error:
        raise _StepError(f"{about} cannot be reached. {_why_no_connection(error, host)}") from None

    status = _status_of_reply(link, "\r\n".join([*lines, "", ""]).encode())
    if status.startswith("2"):
        return link
    link.close()
    if not status:
        raise _StepError(f"{about} does not answer a request for a tunnel (HTTP CONNECT).")
    if status == "407":
        raise _StepError(f"{about} refuses without the right user and password (HTTP 407).")
    if status.startswith("5"):
        raise _StepError(f"{about} cannot reach it (HTTP {status}). It may not have started.")
    raise _StepError(f"{about} refuses (HTTP {status}). It must allow CONNECT to {file.address}.")


def _status_of_reply(link: socket.socket, request: bytes) -> str:
    """Send an HTTP request, and return the reply's status code, or nothing without a reply."""
    head = b""
    try:
        link.sendall(request)
        while b"\r\n\r\n" not in head and len(head) < 2**16 and (more := link.recv(4096)):
            head += more
    except OSError:
        return ""
    words = head.split(maxsplit=2)
    is_http = head.startswith(b"HTTP/") and len(words) > 1 and words[1].isdigit()
    return words[1][:3].decode() if is_http else ""


def _shake_hands(file: SiteEndpoint, link: socket.socket) -> None:
    """Check the coordinator's certificate, and see whether it accepts the site's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    try:
        context.load_verify_locations(file.authority)
        context.load_cert_chain(file.certificate, file.key)
    except OSError as error:
        raise _StepError(f"TLS cannot use the site's key or certificates: {error}") from None
    try:
        secured = context.wrap_socket(link, server_hostname=file.expected_name)
    except ssl.SSLCertVerificationError as error:
        raise _StepError(_why_distrusted(file, error)) from None
    except OSError:
        raise _StepError(
            "Something accepts the connection there, but does not complete TLS. It may be another "
            "program, or a firewall or relay in between."
        ) from None

    # In TLS 1.3 a server judges the client last. If it is content, gRPC then speaks first.
    with secured:
        try:
            accepted = bool(secured.recv(1))
        except TimeoutError:
            accepted = True  # by some other server, which waits for the client to speak
        except OSError:
            accepted = False
    if not accepted:
        raise _StepError(
            f"It does not accept the site's certificate, {file.certificate}. That may be from "
            "another authority than it trusts, lack its intermediate certificates, or not be "
            "meant for a client; or the coordinator's clock is wrong."
        )


def _why_distrusted(file: SiteEndpoint, error: ssl.SSLCertVerificationError) -> str:
    """Say why the site does not accept the coordinator's certificate."""
    if error.verify_code == _EXPIRED:
        return "Its certificate has expired, by this machine's clock. It must be renewed there."
    if error.verify_code == _NOT_YET_VALID:
        return "Its certificate is not valid yet, by this machine's clock."
    if error.verify_code in (_WRONG_HOST, _WRONG_IP_ADDRESS):
        return (
            f"Its certificate is not for the name {file.expected_name}. Dial a name that it has, "
            "or give that name as `server_name` in the site's file."
        )
    if error.verify_code == _WRONG_PURPOSE:
        return "Its certificate is not meant for a server."
    return (
        f"Its certificate is from another authority than the one in {file.authority} "
        f"({error.verify_message}). A proxy that opens TLS would cause that too."
    )

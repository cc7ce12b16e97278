"""Chooses gRPC's channel arguments: flow control, keepalive, reconnection and proxies."""

import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address
from urllib.parse import unquote

import grpc

_DEFAULTS: Mapping[str, int] = {
    # The server bounds its replies, and a result's LoD cannot come in chunks.
    "grpc.max_receive_message_length": -1,
    "grpc.http2.max_frame_size": 1 << 20,
    # A ping goes only when nothing has arrived for this long.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 20_000,
    # Without these, gRPC pings neither between short calls nor far into a long one.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    # Despite its name, this is the time that a new connection has for its handshakes.
    "grpc.min_reconnect_backoff_ms": 20_000,
    # gRPC's own pause between connections grows to two minutes, far past the retries.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # One server thread serves a connection, so clients must not share one.
    "grpc.use_local_subchannel_pool": 1,
}
# gRPC sizes its window by pinging during downloads, and holds those pings to a timeout however much
# data arrives. On a slow link their answers wait behind that data, and a healthy connection would
# be dropped. So the window is fixed, and wide enough for a long link.
_FIXED_WINDOW = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 16 << 20}
# Before 1.74, a window that is not probed shrinks to 64 KiB whatever was asked for.
_PROBED_WINDOW = {"grpc.http2.bdp_probe": 1, "grpc.http2.lookahead_bytes": 2 << 20}
CAN_FIX_WINDOW = tuple(map(int, grpc.__version__.split(".")[:2])) >= (1, 74)
# How many keepalive timeouts a ping is allowed if it may be a probe. This gives gRPC's own minute.
_PROBE_ALLOWANCE = 3
# gRPC reads this many milliseconds as "never".
_NEVER_MS = 2**31 - 1
# A scheme, and the authority that may follow it, such as the name server of dns://SERVER/HOST.
_SCHEME = re.compile(r"(dns|ipv4|ipv6):(//[^/]*)?/?")
_LOOPBACK_NAMES = {"localhost", "localhost.localdomain", "ip6-localhost", "ip6-loopback"}


def channel_options(address: str, given: Mapping[str, int | str]) -> dict[str, int | str]:
    """The arguments of a channel to `address`. Those that the user has given win."""
    window = _FIXED_WINDOW if CAN_FIX_WINDOW else _PROBED_WINDOW
    options: dict[str, int | str] = {**_DEFAULTS, **window, **given}
    # From 1.60, gRPC times every ping by this argument rather than by the documented one.
    allowance = _PROBE_ALLOWANCE if options["grpc.http2.bdp_probe"] else 1
    ping_timeout_ms = allowance * int(options["grpc.keepalive_timeout_ms"])
    options.setdefault("grpc.http2.ping_timeout_ms", min(ping_timeout_ms, _NEVER_MS))
    if is_local(address) and "grpc.http_proxy" not in given:
        options.setdefault("grpc.enable_http_proxy", 0)
    return options


def is_local(address: str) -> bool:
    """Whether a gRPC target names this machine, so that a proxy would reach the wrong one."""
    target = unquote(address).lower()
    if target.startswith(("unix:", "unix-abstract:")):
        return True
    if scheme := _SCHEME.match(target):
        target = target[scheme.end() :]
    return any(_is_local_host(_host_of(endpoint)) for endpoint in target.split(","))


def _host_of(endpoint: str) -> str:
    if endpoint.startswith("["):
        return endpoint[1:].partition("]")[0]
    # With more colons than one, it is an IPv6 address that has no port.
    return endpoint.partition(":")[0] if endpoint.count(":") == 1 else endpoint


def _is_local_host(host: str) -> bool:
    if ip := _ip_address(host):
        # A connection to 0.0.0.0 or :: goes to loopback too.
        return ip.is_loopback or ip.is_unspecified
    name = host.removesuffix(".")
    return name in _LOOPBACK_NAMES or name.endswith(".localhost")


def _ip_address(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(OSError, ValueError):
        # Unlike IPv4Address, inet_aton reads short forms such as 127.1.
        return IPv4Address(socket.inet_aton(host))
    with suppress(ValueError):
        ip = IPv6Address(host)
        return ip.ipv4_mapped or ip
    return None

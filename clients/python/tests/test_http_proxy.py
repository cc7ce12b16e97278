"""The proxy that the environment names carries calls to other machines, and no others."""

import secrets
import socket
from types import SimpleNamespace

import pytest

import tensorsplice as ts
from tensorsplice._channel import is_local

VARIABLES = ["grpc_proxy", "https_proxy", "http_proxy"]


@pytest.fixture(params=VARIABLES)
def proxy(request, link, monkeypatch):
    """A proxy that leads to the server, whatever it is asked for."""
    for name in [*VARIABLES, "no_grpc_proxy", "no_proxy"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(request.param, f"http://{link.address}")
    link.tunnels = []
    return link


def at(address):
    return SimpleNamespace(address=address)


def test_loopback_is_reached_directly(connect, server, proxy):
    port = server.address.partition(":")[2]
    hosts = ["127.0.0.1", "localhost", "LocalHost", "dns:localhost", "dns:///127.0.0.1"]
    for host in [*hosts, "ipv4:127.0.0.1", "ipv4:///127.0.0.1"]:
        assert connect(at(f"{host}:{port}")).healthy(timeout=None), host
    assert proxy.tunnels == []


@pytest.mark.parametrize("proxy", ["http_proxy"], indirect=True)
@pytest.mark.parametrize(
    ("family", "bind", "target"),
    [
        (socket.AF_INET, ("127.8.9.10", 0), "{0}:{1}"),
        (socket.AF_INET6, ("::1", 0), "[{0}]:{1}"),
        (socket.AF_INET6, ("::1", 0), "ipv6:[{0}]:{1}"),
        (socket.AF_UNIX, f"\0tensorsplice-{secrets.token_hex(8)}", "unix-abstract:{name}"),
    ],
    ids=["ipv4", "ipv6", "ipv6-scheme", "abstract"],
)
def test_other_local_sockets_are_reached_directly(proxy, cleanup, family, bind, target):
    try:
        listener = cleanup.enter_context(socket.create_server(bind, family=family))
    except OSError as error:
        pytest.skip(f"this machine cannot listen there: {error}")
    address = target.format(*listener.getsockname(), name=bind[1:])
    with ts.Client(address) as client:
        assert not client.healthy(timeout=0.3)
        assert proxy.tunnels == []
        listener.settimeout(15)
        listener.accept()[0].close()


def test_another_machine_is_reached_through_the_proxy(connect, proxy):
    connect(at("tensors.invalid:50051")).describe()
    assert proxy.tunnels == ["tensors.invalid:50051"]


@pytest.mark.parametrize("proxy", ["http_proxy"], indirect=True)
def test_channel_options_can_ask_for_a_proxy_to_loopback(connect, server, proxy):
    for options in ({"grpc.enable_http_proxy": 1}, {"grpc.http_proxy": f"http://{proxy.address}"}):
        connect(server, channel_options=options).describe()
    assert proxy.tunnels == [server.address] * 2


def test_which_targets_are_local():
    local = """
        localhost localhost.:1 api.localhost:1 ip6-localhost:1 127.255.0.3 127.1:1 0.0.0.0:1
        ::1 [::1] [::]:1 [0:0:0:0:0:0:0:1]:1 [::ffff:127.0.0.1]:1 ipv6:%5B::1%5D:1 dns:///[::1]:1
        dns://ns.test:53/localhost:1 ipv4:127.0.0.1:1,127.0.0.2:2 unix:a.sock unix:///run/a.sock
    """
    remote = """
        tensors.test:1 localhost.test:1 notlocalhost:1 127.0.0.1.test:1 128.0.0.1:1 192.0.2.1
        [2001:db8::1]:1 2001:db8::1 [::ffff:192.0.2.1]:1 dns://127.0.0.1:53/tensors.test:1
        dns:///tensors.test ipv4:192.0.2.1:1,192.0.2.2:1 unixbox:1 xds:///tensors
    """
    assert [target for target in local.split() if not is_local(target)] == []
    assert [target for target in remote.split() if is_local(target)] == []

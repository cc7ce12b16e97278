"""TLS, mutual TLS and tokens."""

import shutil
import subprocess

import pytest

import tensorsplice as ts
from harness import noise, same


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is needed to make certificates")
    folder = tmp_path_factory.mktemp("pems")
    leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:"
    for name in ("ca", "stranger", "server", "client"):
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.pem"
        command += f" {leaf}{name}.test" if name in ("server", "client") else ""
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def serve_tls(serve, pems, *flags):
    return serve("--tls-cert", pems / "server.pem", "--tls-key", pems / "server.key", *flags)


def works(client):
    for x in (noise(10), noise(5 << 20)):
        same(client.concat([x]), x)


def is_turned_away(client):
    for x in (noise(10), noise(5 << 20)):
        with pytest.raises(ts.Unauthenticated) as caught:
            client.concat([x])
        assert caught.value.reason == "UNAUTHENTICATED"
    assert client.healthy()


def test_tls_checks_the_authority_and_the_name(connect, serve, pems):
    server = serve_tls(serve, pems)
    works(connect(server, tls=ts.Tls(ca=(pems / "ca.pem").read_bytes(), server_name="server.test")))
    for ca, name in [("stranger.pem", "server.test"), ("ca.pem", "other.test")]:
        with pytest.raises(ts.Unavailable):
            connect(server, tls=ts.Tls(ca=pems / ca, server_name=name), retry_for=0).describe()


def test_mutual_tls(connect, serve, pems):
    server = serve_tls(serve, pems, "--tls-client-ca", pems / "ca.pem")
    trust = {"ca": str(pems / "ca.pem"), "server_name": "server.test"}
    works(connect(server, tls=ts.Tls(**trust, cert=pems / "client.pem", key=pems / "client.key")))
    is_turned_away(connect(server, tls=ts.Tls(**trust)))
    with pytest.raises(ValueError, match="both cert and key"):
        ts.Tls(cert=pems / "client.pem")


def test_tokens(connect, serve, tmp_path):
    (tmp_path / "tokens").write_text("sesame\n")
    server = serve("--token-file", tmp_path / "tokens")
    works(connect(server, token=(tmp_path / "tokens").read_text()))
    is_turned_away(connect(server, token="barley"))
    is_turned_away(connect(server))

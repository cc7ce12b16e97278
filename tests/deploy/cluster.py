"""Replicas behind the shipped proxy, with dnsmasq in place of the headless service."""

import re
import signal
from functools import partial

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from programs import DEPLOY, PATIENCE_SECONDS, Server, fetch, free_ports, need

NAME = "replicas.tensorsplice.test"
SCRIPT = DEPLOY / "kubernetes/base/proxy.sh"
DIRECT = {"grpc.enable_http_proxy": 0}


class Cluster:
    """Replicas that share ports as pods do, each on a loopback address of its own."""

    def __init__(self, processes, folder, *flags, replicas=3, script=SCRIPT):
        need("nginx", "dnsmasq")
        self.processes, self.flags = processes, ["--device", "cpu", "--workers", 1, *flags]
        self.hosts_file, self.replicas = folder / "hosts", {}
        *self.ports, dns_port, grpc_port, status_port = free_ports(5)
        self.address, self.status = f"127.0.0.1:{grpc_port}", f"127.0.0.1:{status_port}"
        for number in range(replicas):
            self.start(f"127.0.0.{2 + number}")
        self.write_hosts(self.replicas)
        self.dns = processes.start(
            *("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"),
            *("--bind-interfaces", "--listen-address=127.0.0.1", f"--port={dns_port}"),
            *(f"--addn-hosts={self.hosts_file}", f"--local=/{NAME}/"),
        )
        env = {
            "GRPC_BIND": self.address,
            "STATUS_BIND": self.status,
            "NAMESERVER": f"127.0.0.1:{dns_port}",
            "REPLICAS_NAME": NAME,
            "REPLICA_PORT": str(self.ports[0]),
            "REPLICA_METRICS_PORT": str(self.ports[1]),
            "TMPDIR": str(folder),
        }
        # SIGKILL would leave nginx's workers running.
        self.proxy = processes.start("sh", script, env=env, ending=signal.SIGTERM)
        processes.until(self.proxy, "the proxy", self.is_ready)

    def start(self, host):
        self.replicas[host] = Server(self.processes, *self.flags, host=host, ports=self.ports)
        return self.replicas[host]

    def stop(self, host):
        process = self.replicas.pop(host).process
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0

    def write_hosts(self, hosts):
        draft = self.hosts_file.with_suffix(".draft")
        draft.write_text("".join(f"{host} {NAME}\n" for host in hosts))
        draft.replace(self.hosts_file)

    def announce(self, hosts):
        self.write_hosts(hosts)
        self.dns.send_signal(signal.SIGHUP)

    def is_ready(self):
        try:
            fetch(f"http://{self.status}/ready")
        except OSError:
            return False
        return True

    def accepted(self):
        """The connections that the proxy has accepted, the one that asks included."""
        return int(re.search(r"requests\s+(\d+)", fetch(f"http://{self.status}/status"))[1])

    def requests(self):
        return [replica.requests() for replica in self.replicas.values()]


class Stock:
    """grpcio with no retries, which learns the schema by reflection. Requests are dicts."""

    def __init__(self, address, options=None):
        options = DIRECT | {"grpc.enable_retries": 0} | (options or {})
        self.channel = grpc.insecure_channel(address, list(options.items()))
        self.pool = DescriptorPool(ProtoReflectionDescriptorDatabase(self.channel))
        self.run = self.method("tensorsplice.v1.TensorService", "Run")
        self.stream = self.method("tensorsplice.v1.TensorService", "Stream")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def method(self, service, name):
        method = self.pool.FindServiceByName(service).methods_by_name[name]
        request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        kinds = [method.client_streaming, method.server_streaming]
        bind = getattr(self.channel, "_".join("stream" if kind else "unary" for kind in kinds))
        call = bind(
            f"/{service}/{name}",
            request_serializer=lambda fields: request(**fields).SerializeToString(),
            response_deserializer=reply.FromString,
        )
        return partial(call, timeout=PATIENCE_SECONDS)

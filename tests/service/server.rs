//! Starts the binary on free loopback ports, and reads its logs and metrics.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

use serde_json::Value;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::proto::tensor_service_client::TensorServiceClient;

pub type Client = TensorServiceClient<Channel>;

pub struct Server {
    child: Child,
    pub address: String,
    metrics_address: String,
    /// The lines logged up to the first "listening".
    pub start_up: Vec<Value>,
    later_lines: Option<thread::JoinHandle<String>>,
}

/// The binary, with no GPU in sight even on a machine that has one.
pub fn binary() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorsplice"));
    command.env("CUDA_VISIBLE_DEVICES", "").env_remove("RUST_LOG");
    command
}

/// Runs a command that must fail, and returns what it said.
pub fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{:?}: {said}", output.status);
    said
}

pub const FREE_PORTS: [&str; 5] =
    ["serve", "--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"];

/// Waits for something that is sure to happen. The bound only keeps a failure from hanging.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    for _ in 0..6000 {
        if holds().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never happened that {what}");
}

impl Server {
    pub fn start(flags: &[&str]) -> Self {
        Self::start_with(binary(), flags)
    }

    pub fn start_with(mut command: Command, flags: &[&str]) -> Self {
        let mut child = command
            .args(FREE_PORTS)
            .args(["--log-format", "json"])
            .args(flags)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let mut server = Self {
            child,
            address: String::new(),
            metrics_address: String::new(),
            start_up: Vec::new(),
            later_lines: None,
        };
        while server.address.is_empty() {
            let line = lines.next().expect("the server ended before it listened");
            let line: Value = serde_json::from_str(&line).unwrap_or_else(|_| panic!("{line}"));
            match (line["message"].as_str(), line["address"].as_str()) {
                (Some("listening"), Some(address)) => server.address = address.into(),
                (Some("serving metrics"), Some(address)) => server.metrics_address = address.into(),
                _ => {}
            }
            server.start_up.push(line);
        }
        let shown = lines.inspect(|line| eprintln!("{line}"));
        server.later_lines = Some(thread::spawn(move || shown.map(|line| line + "\n").collect()));
        server
    }

    pub async fn channel(&self) -> Channel {
        Endpoint::from_shared(format!("http://{}", self.address)).unwrap().connect().await.unwrap()
    }

    /// A client on a connection of its own, with gRPC's default limits.
    pub async fn client(&self) -> Client {
        Client::new(self.channel().await)
    }

    pub async fn health(&self) -> ServingStatus {
        self.health_of("").await
    }

    pub async fn health_of(&self, service: &str) -> ServingStatus {
        let mut client = HealthClient::new(self.channel().await);
        client
            .check(HealthCheckRequest { service: service.into() })
            .await
            .unwrap()
            .into_inner()
            .status()
    }

    pub async fn ready(&self) {
        eventually("the server was ready", async || self.health().await == ServingStatus::Serving)
            .await;
    }

    pub fn metrics(&self) -> String {
        self.page("/metrics")
    }

    pub fn page(&self, path: &str) -> String {
        let mut socket = TcpStream::connect(&self.metrics_address).unwrap();
        socket
            .write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
            .unwrap();
        let mut page = String::new();
        socket.read_to_string(&mut page).unwrap();
        page
    }

    /// One series, named without its prefix.
    pub fn metric(&self, series: &str) -> f64 {
        self.try_metric(series).unwrap_or_else(|| panic!("no {series} in\n{}", self.metrics()))
    }

    fn try_metric(&self, series: &str) -> Option<f64> {
        let start = format!("tensorsplice_{series} ");
        self.metrics().lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
    }

    pub async fn reaches(&self, series: &str, holds: impl Fn(f64) -> bool) {
        let what = format!("{series} was as expected");
        eventually(&what, async || self.try_metric(series).is_some_and(&holds)).await;
    }

    pub async fn reserved_reaches(&self, holds: impl Fn(f64) -> bool) {
        self.reaches("memory_reserved_bytes", holds).await;
    }

    pub async fn all_memory_returns(&self) {
        self.reserved_reaches(|bytes| bytes == 0.0).await;
    }

    pub fn resident_bytes(&self) -> u64 {
        self.status_bytes("VmRSS:")
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        self.status_bytes("VmHWM:")
    }

    fn status_bytes(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Drains the server, and returns all that it logged.
    pub async fn stop(&mut self) -> String {
        self.signal("TERM");
        assert!(self.exit_status().await.success());
        format!("{:?}\n{}", self.start_up, self.later_lines.take().unwrap().join().unwrap())
    }

    pub async fn exit_status(&mut self) -> ExitStatus {
        eventually("the server exited", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

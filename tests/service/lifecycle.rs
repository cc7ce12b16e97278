//! Starting, describing and stopping the server, and the other commands.

use std::fs;

use serde_json::Value;
use tonic_health::pb::health_check_response::ServingStatus;

use crate::{
    calls::*,
    proto::{DescribeRequest, Device},
    server::{Client, FREE_PORTS, Server, binary, failure},
};

#[tokio::test]
async fn flags_come_from_the_environment_too_and_describe_reports_them() {
    let mut command = binary();
    command.env("TENSORSPLICE_WORKERS", "3").env("TENSORSPLICE_MEMORY_BUDGET", "1MiB");
    let server = Server::start_with(command, &["--memory-budget", "300 MB"]);
    let description =
        server.client().await.describe(DescribeRequest {}).await.unwrap().into_inner();
    let ([cpu], Some(limits)) = (&description.devices[..], description.limits) else {
        panic!("{description:?}")
    };
    assert_eq!((cpu.device(), &cpu.name[..], cpu.workers), (Device::Cpu, "cpu", 3));
    assert_eq!(
        (limits.memory_budget_bytes, limits.max_message_bytes, limits.max_rank),
        (300_000_000, 64 << 20, 9)
    );
    assert_eq!(server.health().await, ServingStatus::Serving);
    assert!(
        server
            .start_up
            .iter()
            .any(|line| line["message"] == "found device" && line["device"] == "cpu")
    );
}

#[test]
fn sizes_that_cannot_fit_are_warned_of_at_start_up_and_the_defaults_are_not() {
    let folder = tempfile::tempdir().unwrap();
    let tables = ["--tables", folder.path().to_str().unwrap()];
    for flags in [&[][..], &["--memory-budget", "60TiB"], &["--table-memory", "60TiB"]] {
        let server = Server::start(&[&tables, flags].concat());
        let has_warned = server.start_up.iter().any(|line| line["needed_bytes"].is_u64());
        assert_eq!(has_warned, !flags.is_empty(), "{flags:?}");
    }
}

#[tokio::test]
async fn a_unix_socket_replaces_an_abandoned_one_and_is_removed_on_exit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.sock");
    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
    let address = format!("unix:{}", path.display());
    let mut server = Server::start(&["--listen", &address]);
    let mut client = Client::new(
        tonic::transport::Endpoint::new(address.clone()).unwrap().connect().await.unwrap(),
    );
    let (request, expected) = columns(1000, &[300, 700]);
    assert!(client.run(request).await.unwrap().into_inner().outputs == expected);
    assert!(
        failure(binary().args(FREE_PORTS).args(["--listen", &address]))
            .starts_with("error: cannot listen on unix:")
    );
    server.signal("TERM");
    assert!(server.exit_status().await.success() && !path.exists());
}

/// Runs `bench` on a file of workloads, saved as Windows would.
pub fn bench(
    mut command: std::process::Command,
    flags: &[&str],
    workloads: &str,
) -> Result<Vec<Value>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("\u{feff}[\r\n{workloads}\r\n]")).unwrap();
    let output = command
        .args(["bench", "--json", "--workloads"])
        .arg(file.path())
        .args(flags)
        .output()
        .unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout)
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

pub const SPLIT: &str = r#"{"name": "s", "op": "split", "dtype": "float16", "axis": -1, "pieces": [[9, 3], [9, 1]], "repeat": 2}"#;

#[test]
fn bench_prints_an_object_for_each_workload() {
    let row_op = |op| {
        format!(
            r#"{{"name": "{op}", "op": "{op}", "dtype": "int8", "pieces": [[50, 4]], "rows": 7}}"#
        )
    };
    let others =
        ["gather_rows", "scatter_rows", "repeat_rows", "sequence_to_batch", "sequence_pad"]
            .map(row_op)
            .join(",");
    let results = bench(binary(), &["--threads", "2"], &format!("{SPLIT},{others}")).unwrap();
    let bytes: Vec<_> = results.iter().map(|result| result["bytes"].as_u64().unwrap()).collect();
    assert_eq!(bytes, [144, 28, 200, 1400, 200, 420]);
    assert!(
        results[0]["name"] == "s"
            && results[0]["seconds"].is_f64()
            && results[0]["memcpy_seconds"].is_f64()
    );
}

#[test]
fn bench_names_the_mistake_in_a_workload() {
    for (right, wrong, words) in [
        ("float16", "half", "no dtype \"half\""),
        ("[9, 1]", "[8, 1]", "must agree"),
        ("axis", "axes", "line 2"),
    ] {
        let said = bench(binary(), &[], &SPLIT.replace(right, wrong)).unwrap_err();
        assert!(said.contains(words), "{said}");
    }
}

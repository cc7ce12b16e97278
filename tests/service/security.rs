//! TLS, tokens, and what the logs may hold.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tempfile::TempDir;
use tonic::{
    Code,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{
    calls::*,
    proto::{GatherRows, op::Kind, run_request::Work},
    raw::*,
    server::{Client, FREE_PORTS, Server, binary, failure},
};

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate and its key.
    fn issue(&self) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(["localhost".to_owned()]).unwrap();
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    async fn connect(&self, server: &Server, shown: Option<(String, String)>) -> Option<Channel> {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(self.0.pem()));
        let tls = shown
            .into_iter()
            .fold(tls, |tls, (cert, key)| tls.identity(Identity::from_pem(cert, key)));
        let endpoint = Endpoint::from_shared(format!("https://{}", server.address)).unwrap();
        endpoint.tls_config(tls.domain_name("localhost")).unwrap().connect().await.ok()
    }
}

fn file(folder: &TempDir, name: &str, text: &str) -> String {
    let path = folder.path().join(name);
    fs::write(&path, text).unwrap();
    path.to_str().unwrap().to_owned()
}

async fn run_on(channel: Channel) -> Result<(), tonic::Status> {
    let (request, expected) = columns(1000, &[1000, 2000]);
    assert!(Client::new(channel).run(request).await?.into_inner().outputs == expected);
    Ok(())
}

#[tokio::test]
async fn tls_serves_any_caller_and_mutual_tls_only_those_it_knows() {
    let (folder, authority) = (TempDir::new().unwrap(), Authority::new());
    let (cert, key) = authority.issue();
    let (cert, key) =
        (file(&folder, "cert", &cert), file(&folder, "key", &key.replace('\n', "\r\n")));
    let flags = ["--tls-cert", &cert, "--tls-key", &key];
    let server = Server::start(&flags);
    run_on(authority.connect(&server, None).await.unwrap()).await.unwrap();
    assert!(run_on(server.channel().await).await.is_err());

    let ca = file(&folder, "ca", &authority.0.pem());
    let server = Server::start(&[&flags[..], &["--tls-client-ca", &ca]].concat());
    run_on(authority.connect(&server, Some(authority.issue())).await.unwrap()).await.unwrap();
    let anonymous = authority.connect(&server, None).await.unwrap();
    HealthClient::new(anonymous.clone()).check(HealthCheckRequest::default()).await.unwrap();
    let status = run_on(anonymous).await.unwrap_err();
    assert_refusal(&status, Code::Unauthenticated, "UNAUTHENTICATED", "client certificate");
    // Under TLS 1.3 a client hears of a bad certificate only after its own handshake has ended.
    if let Some(stranger) = authority.connect(&server, Some(Authority::new().issue())).await {
        assert!(run_on(stranger).await.is_err());
    }
    assert!(server.page("/healthz").starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn all_but_health_needs_a_token_and_no_secret_reaches_the_log() {
    let folder = TempDir::new().unwrap();
    let tokens = file(&folder, "tokens", "\u{feff}# the old one\r\nsesame-1\r\n\r\n  sesame-2  ");
    let mut command = binary();
    command.env("RUST_LOG", "trace,h2=loud");
    let mut server = Server::start_with(command, &["--token-file", &tokens]);
    assert_eq!(server.start_up[0]["directive"], "h2=loud");
    let connection = Connection::to(&server).await;
    let call = async |path: &str, token: &str, request: &crate::proto::RunRequest| {
        let mut call = connection.open(path, &[("authorization", token)]).await;
        call.send(&framed(request), true);
        call.status().await
    };
    let plain = concat(0, vec![tensor(crate::proto::Dtype::Uint8, &[6], b"sesame".to_vec())]);
    for token in ["Bearer sesame-1", "bearer sesame-2"] {
        assert_eq!(call(RUN, token, &plain).await.code(), Code::Ok);
    }
    for token in
        ["", "sesame-1", "Bearer ", "Bearer sesame-", "Bearer sesame-12", "Bearer # the old one"]
    {
        assert_refusal(
            &call(RUN, token, &plain).await,
            Code::Unauthenticated,
            "UNAUTHENTICATED",
            "",
        );
    }
    let reflection = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
    for path in [STREAM, "/tensorsplice.v1.TensorService/Describe", reflection, "/no/such"] {
        assert_eq!(call(path, "", &plain).await.code(), Code::Unauthenticated);
    }
    connection.assert_serving().await;
    assert_eq!(server.metric(r#"requests_total{op="unknown",code="UNAUTHENTICATED"}"#), 7.0);

    let gather = Kind::GatherRows(GatherRows::default());
    let gather = request(gather, vec![random(&[2]), int64s(&[987_654_321_012])]);
    assert!(call(RUN, "Bearer sesame-1", &gather).await.message().contains("987654321012"));
    let mut forged = plain.clone();
    forged.work = Some(Work::Recipe(format!("a\n\u{1b}[2J{}", "b".repeat(5000))));
    let status = call(RUN, "Bearer sesame-1", &forged).await;
    assert!(status.message().len() < 200 && !status.message().contains(char::is_control));
    let log = server.stop().await;
    assert!(log.contains("INDEX_OUT_OF_RANGE"), "{log}");
    assert!(!log.contains("sesame") && !log.contains("987654321012"), "{log}");
}

#[tokio::test]
async fn certificates_follow_their_files_and_a_bad_pair_leaves_the_old_one() {
    let (folder, old, new) = (TempDir::new().unwrap(), Authority::new(), Authority::new());
    let write = |authority: &Authority| {
        let (cert, key) = authority.issue();
        [("cert", cert), ("key", key), ("ca", authority.0.pem())]
            .map(|(name, pem)| file(&folder, name, &pem))
    };
    let [cert, key, ca] = write(&old);
    let mut server =
        Server::start(&["--tls-cert", &cert, "--tls-key", &key, "--tls-client-ca", &ca]);
    file(&folder, "cert", &new.issue().0);
    server.reaches(r#"broken_files{kind="certificate"}"#, |count| count == 1.0).await;
    let earlier = old.connect(&server, Some(old.issue())).await.unwrap();
    run_on(earlier.clone()).await.unwrap();

    write(&new);
    server.reaches(r#"reloads_total{kind="certificate",result="ok"}"#, |count| count == 1.0).await;
    run_on(new.connect(&server, Some(new.issue())).await.unwrap()).await.unwrap();
    run_on(earlier).await.unwrap();
    assert!(old.connect(&server, Some(new.issue())).await.is_none());
    if let Some(withdrawn) = new.connect(&server, Some(old.issue())).await {
        assert!(run_on(withdrawn).await.is_err());
    }
    assert_eq!(server.metric(r#"broken_files{kind="certificate"}"#), 0.0);
    assert!(server.stop().await.contains("does not go with"));
}

#[tokio::test]
async fn tokens_follow_their_file_through_a_link_and_a_bad_file_leaves_the_old_ones() {
    let folder = TempDir::new().unwrap();
    let link = folder.path().join("tokens");
    let point_at = |name: &str, text: &str| {
        std::os::unix::fs::symlink(file(&folder, name, text), folder.path().join("next")).unwrap();
        fs::rename(folder.path().join("next"), &link).unwrap();
    };
    point_at("first", "sesame-1");
    let mut server = Server::start(&["--token-file", link.to_str().unwrap()]);
    let connection = Connection::to(&server).await;
    let accepted = async || {
        let mut accepted = Vec::new();
        for token in ["Bearer sesame-1", "Bearer sesame-2"] {
            let mut call = connection.open(RUN, &[("authorization", token)]).await;
            call.send(&framed(&amplified(64)), true);
            accepted.push(call.status().await.code() == Code::Ok);
        }
        accepted
    };
    let reloads = |result: &str| format!(r#"reloads_total{{kind="token",result="{result}"}}"#);
    point_at("second", "sesame-2\nsesame 3");
    server.reaches(&reloads("error"), |count| count == 1.0).await;
    assert_eq!(accepted().await, [true, false]);
    fs::write(&link, "sesame-2\n").unwrap();
    server.reaches(&reloads("ok"), |count| count == 1.0).await;
    assert_eq!(accepted().await, [false, true]);
    fs::remove_file(&link).unwrap();
    server.reaches(&reloads("error"), |count| count == 2.0).await;
    assert_eq!(accepted().await, [false, true]);
    let log = server.stop().await;
    assert!(log.contains("line 2 is not a token") && !log.contains("sesame"), "{log}");
}

#[test]
fn a_mistake_at_start_up_gives_one_plain_line() {
    let (folder, authority) = (TempDir::new().unwrap(), Authority::new());
    let cert = file(&folder, "cert", &authority.issue().0);
    let other_key = file(&folder, "key", &authority.issue().1);
    let (empty, spaced) =
        (file(&folder, "empty", "# none\n"), file(&folder, "spaced", "\nse same"));
    let taken = Server::start(&[]);
    for (flags, words) in [
        (
            &["--memory-budget", "lots"][..],
            "'--memory-budget <SIZE>': expected a size such as 64MiB",
        ),
        (&["--stall-timeout", "0s"], "--stall-timeout"),
        (&["--device", "tpu"], "possible values: auto, cpu, cuda"),
        (&["--worker", "2"], "--workers"),
        (&["--tls-cert", &cert], "--tls-key"),
        (&["--tls-cert", "absent", "--tls-key", &other_key], "--tls-cert absent: No such file"),
        (&["--tls-cert", &empty, "--tls-key", &other_key], "no PEM certificate"),
        (&["--tls-cert", &cert, "--tls-key", &cert], "no unencrypted PEM private key"),
        (&["--tls-cert", &cert, "--tls-key", &other_key], "does not go with"),
        (&["--token-file", &empty], "holds no token"),
        (&["--token-file", &spaced], "line 2 is not a token"),
        (&["--listen", &taken.address], "cannot listen on 127.0.0.1"),
    ] {
        let said = failure(binary().args(FREE_PORTS).args(flags));
        assert!(said.starts_with("error: ") && said.lines().count() == 1, "{said}");
        assert!(said.contains(words) && !said.contains("se same"), "{said}");
    }
}

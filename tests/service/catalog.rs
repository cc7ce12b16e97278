//! Tables and recipes: loading, reloading and their mistakes. `tests/interop` holds them to NumPy.

use std::fs;

use tempfile::TempDir;
use tokio::task::JoinSet;
use tonic::Code;
use tonic_health::pb::health_check_response::ServingStatus;

use crate::{
    calls::*,
    proto::{op::Kind, run_request::Work, tensor::Payload, *},
    raw::assert_refusal,
    server::{Client, Server, eventually},
};

pub fn npy(descr: &str, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let dims: String = shape.iter().map(|dim| format!("{dim},")).collect();
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({dims})}}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

/// Of vectors, each given by its name, dtype, length and bytes.
pub fn safetensors(tensors: &[(&str, &str, usize, &[u8])]) -> Vec<u8> {
    let (mut header, mut bytes) = (serde_json::Map::new(), Vec::new());
    for &(name, dtype, length, data) in tensors {
        let offsets = [bytes.len(), bytes.len() + data.len()];
        let entry = serde_json::json!({"dtype": dtype, "shape": [length], "data_offsets": offsets});
        header.insert(name.to_owned(), entry);
        bytes.extend_from_slice(data);
    }
    let header = serde_json::to_vec(&header).unwrap();
    [&header.len().to_le_bytes()[..], &header, &bytes].concat()
}

/// A folder of both tables and recipes.
pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn flags(&self) -> [&str; 4] {
        let path = self.0.path().to_str().unwrap();
        ["--tables", path, "--recipes", path]
    }

    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let hidden = self.0.path().join(format!(".{name}"));
        fs::write(&hidden, bytes).unwrap();
        fs::rename(hidden, self.0.path().join(name)).unwrap();
    }

    /// A uint8 table whose every byte is `value`.
    fn put_flat(&self, name: &str, rows: usize, value: u8) {
        self.put(name, npy("|u1", &[rows, 100], &vec![value; rows * 100]));
    }

    pub async fn serve(&self, flags: &[&str]) -> (Server, Client) {
        let server = Server::start(&[&self.flags()[..], flags].concat());
        server.ready().await;
        let client = server.client().await;
        (server, client)
    }
}

pub fn table(name: &str) -> Tensor {
    Tensor { name: name.into(), payload: Some(Payload::Table(name.into())), ..Default::default() }
}

pub fn gather(name: &str, ids: &[i64], missing: Missing) -> RunRequest {
    request(
        Kind::GatherRows(GatherRows { missing: missing.into(), missing_row: 0 }),
        vec![table(name), int64s(ids)],
    )
}

pub async fn first_output(client: &Client, request: RunRequest) -> Result<Vec<u8>, tonic::Status> {
    Ok(data(&client.clone().run(request).await?.into_inner().outputs[0]).to_vec())
}

async fn first_byte(client: &Client, name: &str) -> Option<u8> {
    Some(first_output(client, gather(name, &[0], Missing::Unspecified)).await.ok()?[0])
}

pub fn recipe(name: &str, inputs: Vec<Tensor>) -> RunRequest {
    RunRequest { inputs, work: Some(Work::Recipe(name.into())), ..Default::default() }
}

fn step(kind: Kind, inputs: &[&str], output: &str) -> Step {
    Step {
        op: Some(Op { kind: Some(kind) }),
        inputs: inputs.iter().map(|&name| name.into()).collect(),
        outputs: vec![output.into()],
    }
}

const FAILED: &str = r#"reloads_total{kind="table",result="error"}"#;

#[tokio::test]
async fn a_table_with_keys_is_looked_up_by_id() {
    let folder = Folder::new();
    folder.put("item.npy", npy("|u1", &[3, 2], &[1, 2, 3, 4, 5, 6]));
    folder.put("item.keys.npy", npy("<i8", &[3], &data(&int64s(&[i64::MIN, -1, 1 << 50]))));
    let (server, mut client) = folder.serve(&[]).await;
    let found =
        first_output(&client, gather("item", &[1 << 50, 0, -1, i64::MIN, 2], Missing::Zero)).await;
    assert_eq!(found.unwrap(), [5, 6, 0, 0, 3, 4, 1, 2, 0, 0]);
    assert_eq!(server.metric(r#"missing_ids_total{table="item"}"#), 2.0);
    let status =
        first_output(&client, gather("item", &[-1, 7], Missing::Unspecified)).await.unwrap_err();
    assert_refusal(
        &status,
        Code::InvalidArgument,
        "INDEX_OUT_OF_RANGE",
        "7 at position 1, but table \"item\" has no such key",
    );
    assert_eq!(
        first_output(&client, concat(0, vec![table("item")])).await.unwrap(),
        [1, 2, 3, 4, 5, 6]
    );
    let misdescribed = concat(0, vec![Tensor { shape: vec![2, 3], ..table("item") }]);
    let status = first_output(&client, misdescribed).await.unwrap_err();
    assert_refusal(&status, Code::InvalidArgument, "SHAPE_MISMATCH", "table \"item\" has [3, 2]");
    let listed = client.describe(DescribeRequest {}).await.unwrap().into_inner().tables;
    assert!(
        matches!(&listed[..], [only] if only.name == "item" && only.keyed && only.shape == [3, 2])
    );
    assert!(server.metric("table_bytes") > 6.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn swapping_a_table_under_load_fails_no_call_and_mixes_no_versions() {
    const LAST: u8 = 4;
    let folder = Folder::new();
    folder.put_flat("t.npy", 20_000, 0);
    let (server, client) = folder.serve(&[]).await;
    // The table is named twice, and the steps index along two axes, so they run as separate jobs.
    let steps = vec![
        step(Kind::GatherRows(Default::default()), &["t", "ids"], "a"),
        step(Kind::GatherRows(Default::default()), &["again", "ids"], "b"),
        step(Kind::Stack(Stack { axis: 2 }), &["a", "b"], "c"),
    ];
    let ids =
        Tensor { name: "ids".into(), ..int64s(&(0..1000).map(|row| row * 20).collect::<Vec<_>>()) };
    let inputs = vec![table("t"), Tensor { name: "again".into(), ..table("t") }, ids];
    let request = RunRequest {
        inputs,
        work: Some(Work::Program(Program { steps, outputs: vec!["c".into()] })),
        ..Default::default()
    };
    let mut callers = JoinSet::new();
    for _ in 0..3 {
        let (client, request) = (server.client().await, request.clone());
        callers.spawn(async move {
            let mut seen = 0;
            for _ in 0..1_000_000 {
                let bytes = first_output(&client, request.clone()).await.unwrap();
                assert!(bytes[0] >= seen && bytes == vec![bytes[0]; 200_000]);
                seen = bytes[0];
                if seen == LAST {
                    return;
                }
            }
            panic!("the last version never came");
        });
    }
    for version in 1..=LAST {
        folder.put_flat("t.npy", 20_000, version);
        eventually("the version was served", async || {
            first_byte(&client, "t").await == Some(version)
        })
        .await;
    }
    callers.join_all().await;
    server.reaches("table_bytes", |bytes| bytes == 2e6).await;
    assert_eq!(server.metric(FAILED), 0.0);
}

#[tokio::test]
async fn a_broken_file_is_counted_and_leaves_the_old_version_serving() {
    let folder = Folder::new();
    folder.put_flat("t.npy", 10, 1);
    let (mut server, client) = folder.serve(&[]).await;
    folder.put("never.safetensors", "not a tensor file");
    let whole = npy("|u1", &[10, 100], &[2; 1000]);
    let damaged = [&whole[..500], &whole[..20], &[&whole[..], b"more"].concat()];
    for (failures, bytes) in (2..).zip(damaged) {
        // In place, as a careless writer would.
        fs::write(folder.0.path().join("t.npy"), bytes).unwrap();
        server.reaches(FAILED, |count| count >= f64::from(failures)).await;
        assert_eq!(first_byte(&client, "t").await, Some(1));
    }
    server.reaches(r#"broken_files{kind="table"}"#, |files| files == 2.0).await;
    folder.put("t.npy", whole);
    eventually("the mended file was served", async || first_byte(&client, "t").await == Some(2))
        .await;
    fs::remove_file(folder.0.path().join("t.npy")).unwrap();
    eventually("the table was gone", async || first_byte(&client, "t").await.is_none()).await;
    assert_eq!(server.health().await, ServingStatus::Serving);
    assert!(server.stop().await.contains("it is truncated"));
}

#[tokio::test]
async fn a_table_that_finds_no_room_is_loaded_once_there_is_some() {
    let folder = Folder::new();
    folder.put_flat("a.npy", 6, 1);
    folder.put_flat("b.npy", 6, 2);
    folder.put_flat("vast.npy", 11, 3);
    let server = Server::start(&[&folder.flags()[..], &["--table-memory", "1000"]].concat());
    let client = server.client().await;
    server.reaches(FAILED, |count| count == 2.0).await;
    let status = first_output(&client, gather("b", &[0], Missing::Zero)).await.unwrap_err();
    assert_refusal(&status, Code::Unavailable, "NOT_LOADED", "--table-memory");
    assert_eq!(server.health().await, ServingStatus::NotServing);
    assert_eq!((first_byte(&client, "a").await, first_byte(&client, "b").await), (Some(1), None));
    fs::remove_file(folder.0.path().join("a.npy")).unwrap();
    eventually("the other was served", async || first_byte(&client, "b").await == Some(2)).await;
    assert_eq!((server.metric(FAILED), server.metric("table_bytes")), (2.0, 600.0));
}

/// Files of the format's first version must go on meaning this.
pub const VERSION_1: &str = r#"version = 1
outputs = ["joined"]

[[inputs]]
name = "user"
dtype = "uint8"
shape = [1, 2]

[[inputs]]
name = "ids"
dtype = "int64"
shape = ["n"]

[[inputs]]
name = "cross"
dtype = "uint8"
shape = ["n", -1]

[[inputs]]
name = "item"
table = "t"

[[inputs]]
name = "count"
values = ["n"]

[[steps]]
op = "repeat_rows"
inputs = ["user", "count"]
outputs = ["users"]

[[steps]]
op = "gather_rows"
inputs = ["item", "ids"]
outputs = ["items"]
missing = "zero"

[[steps]]
op = "concat"
inputs = ["users", "items", "cross"]
outputs = ["joined"]
axis = -1
"#;

pub fn with_recipe(text: &str) -> Folder {
    let folder = Folder::new();
    folder.put("t.npy", npy("|u1", &[2, 1], &[10, 11]));
    folder.put("r.toml", text);
    folder
}

#[tokio::test]
async fn a_recipes_caller_sends_a_name_and_data_only() {
    let folder = with_recipe(VERSION_1);
    folder.put("windows.toml", format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n")));
    let (server, mut client) = folder.serve(&[]).await;
    let bare = |name: &str, bytes: &[u8]| Tensor {
        name: name.into(),
        payload: Some(Payload::Data(bytes.to_vec().into())),
        ..Default::default()
    };
    let ids = data(&int64s(&[1, 5]));
    let (user, ids, cross) =
        (bare("user", &[1, 2]), bare("ids", &ids), bare("cross", &[3, 4, 5, 6]));
    let unnamed =
        [&user, &ids, &cross].map(|input| Tensor { name: String::new(), ..input.clone() });
    let expected = Tensor {
        name: "joined".into(),
        lod: vec![LodLevel { offsets: vec![0, 2], lengths: vec![] }],
        ..tensor(Dtype::Uint8, &[2, 5], vec![1, 2, 11, 3, 4, 1, 2, 0, 5, 6])
    };
    for (name, inputs) in
        [("r", vec![cross.clone(), user.clone(), ids.clone()]), ("windows", unnamed.into())]
    {
        assert_eq!(
            client.run(recipe(name, inputs)).await.unwrap().into_inner().outputs,
            std::slice::from_ref(&expected)
        );
    }
    assert_eq!(server.metric(r#"moved_bytes_total{op="recipe",device="cpu"}"#), 20.0);

    let mut chunked = recipe(
        "r",
        vec![
            Tensor { shape: vec![2], ..ids.clone() },
            user.clone(),
            Tensor { shape: vec![2, 2], ..cross.clone() },
        ],
    );
    let (bytes, mut call) = (take_data(&mut chunked), Call::open(&client).await);
    call.run(1, chunked);
    call.upload(1, &bytes, 3);
    assert_eq!(call.outcome(1).await.unwrap().outputs, [expected]);

    for (last, reason, words) in [
        (None, "BAD_REQUEST", "input \"cross\" is missing; it takes user, ids, cross"),
        (Some(bare("item", &[])), "BAD_REQUEST", "it has no input \"item\""),
        (Some(bare("cross", &[1, 2, 3])), "BAD_TENSOR", "3 bytes do not make uint8 [n, any]"),
        (
            Some(Tensor { shape: vec![4, 1], ..cross.clone() }),
            "SHAPE_MISMATCH",
            "and n is 2 elsewhere",
        ),
        (
            Some(Tensor { layout: Layout::Nhwc.into(), ..cross.clone() }),
            "BAD_TENSOR",
            "but the recipe declares",
        ),
        (Some(Tensor { dtype: Dtype::Int8.into(), ..cross }), "DTYPE_MISMATCH", "declares uint8"),
    ] {
        let ids = Tensor { shape: vec![2], ..ids.clone() };
        let status = client
            .run(recipe("r", [user.clone(), ids].into_iter().chain(last).collect()))
            .await
            .unwrap_err();
        assert_refusal(&status, Code::InvalidArgument, reason, words);
    }
    let listed = client.describe(DescribeRequest {}).await.unwrap().into_inner().recipes;
    assert_eq!(
        (&listed[0].outputs[..], &listed[0].inputs[2].shape[..]),
        (&["joined".to_owned()][..], &[-1, -1][..])
    );

    folder.put("r.toml", VERSION_1.replace("axis", "axes"));
    server.reaches(r#"broken_files{kind="recipe"}"#, |files| files == 1.0).await;
    assert_eq!(server.metric(r#"catalog_entries{kind="recipe"}"#), 2.0);
    folder.put("r.toml", VERSION_1.replace("joined", "renamed"));
    eventually("the new recipe was served", async || {
        client.describe(DescribeRequest {}).await.unwrap().into_inner().recipes[0].outputs
            == ["renamed"]
    })
    .await;
}

#[tokio::test]
async fn keys_and_ids_of_any_integer_dtype_are_compared_as_64_bits() {
    let (folder, hash) = (Folder::new(), (1u64 << 63) + 5);
    folder.put("m.safetensors", safetensors(&[("a", "U8", 2, &[7, 8]), ("b", "U8", 2, &[7, 8])]));
    folder.put("a.keys.npy", npy("<u8", &[2], &[3, hash].map(u64::to_le_bytes).concat()));
    folder.put("b.keys.npy", npy("<i4", &[2], &[3, -1].map(i32::to_le_bytes).concat()));
    let (_server, mut client) = folder.serve(&[]).await;
    for (name, dtype, shape, ids, rows, missing) in [
        ("a", Dtype::Uint64, &[2][..], [hash, 3].map(u64::to_le_bytes).concat(), &[8, 7][..], 0),
        ("a", Dtype::Int64, &[2, 1], [hash, 5].map(u64::to_le_bytes).concat(), &[8, 0], 1),
        ("b", Dtype::Int8, &[2, 2], vec![0xff, 3, 0, 1], &[8, 7, 0, 0], 2),
        ("b", Dtype::Uint32, &[1], vec![0xff; 4], &[0], 1),
    ] {
        let mut request = gather(name, &[], Missing::Zero);
        request.inputs[1] = tensor(dtype, shape, ids);
        let reply = client.run(request).await.unwrap().into_inner();
        assert_eq!(reply.outputs, [tensor(Dtype::Uint8, shape, rows.to_vec())]);
        assert_eq!(reply.stats.unwrap().missing_ids, missing);
    }
}

#[tokio::test]
async fn a_gather_from_what_was_made_of_a_table_with_keys_is_refused() {
    let folder = Folder::new();
    folder.put("base.npy", npy("|u1", &[3, 2], &[1, 2, 3, 4, 5, 6]));
    folder.put("base.keys.npy", npy("<i8", &[3], &data(&int64s(&[2, 0, 500]))));
    folder.put("delta.npy", npy("|u1", &[1, 2], &[7, 8]));
    let (_server, mut client) = folder.serve(&[]).await;
    let mut run = async |steps: Vec<Step>| {
        let ids = Tensor { name: "ids".into(), ..int64s(&[2, 0, 500]) };
        let work = Some(Work::Program(Program { steps, outputs: vec!["y".into()] }));
        let inputs = vec![table("base"), table("delta"), ids];
        client.run(RunRequest { inputs, work, ..Default::default() }).await
    };
    let lookup = |from, to| {
        step(
            Kind::GatherRows(GatherRows { missing: Missing::Zero.into(), missing_row: 0 }),
            &[from, "ids"],
            to,
        )
    };
    let joined = |from, to| step(Kind::Concat(Default::default()), from, to);
    let columns = Split { axis: 1, parts: 2, skip: vec![1], ..Default::default() };
    for mut steps in [
        vec![joined(&["base", "delta"], "x")],
        vec![step(Kind::Split(columns), &["base"], "x")],
        vec![joined(&["delta", "base"], "w"), step(Kind::Stack(Stack { axis: 2 }), &["w"], "x")],
    ] {
        steps.push(lookup("x", "y"));
        let status = run(steps).await.unwrap_err();
        assert_refusal(
            &status,
            Code::InvalidArgument,
            "BAD_REQUEST",
            "gather from that table first",
        );
    }
    // What a gather gives has rows by position, and both gathers' missing ids count.
    let reply = run(vec![
        lookup("base", "a"),
        lookup("delta", "b"),
        joined(&["a", "b"], "x"),
        lookup("x", "y"),
    ]);
    let reply = reply.await.unwrap().into_inner();
    assert_eq!(data(&reply.outputs[0])[..], [5, 6, 1, 2, 0, 0]);
    assert_eq!(reply.stats.unwrap().missing_ids, 3);
}

#[tokio::test]
async fn a_server_that_lacks_a_recipes_table_is_live_but_not_ready() {
    let folder = with_recipe(VERSION_1);
    folder.put("t.npy", &npy("|u1", &[2, 1], &[10, 11])[..40]);
    folder.put_flat("other.npy", 1, 9);
    let mut server = Server::start(&folder.flags());
    let client = server.client().await;
    eventually("the other table answered", async || first_byte(&client, "other").await == Some(9))
        .await;
    server.reaches(r#"broken_files{kind="table"}"#, |files| files == 1.0).await;
    for request in [recipe("r", vec![]), gather("t", &[0], Missing::Zero)] {
        let status = first_output(&client, request).await.unwrap_err();
        assert_refusal(&status, Code::Unavailable, "NOT_LOADED", "t.npy: it is truncated");
    }
    assert_eq!(server.health().await, ServingStatus::NotServing);
    assert_eq!(server.health_of("liveness").await, ServingStatus::Serving);
    assert!(server.page("/healthz").starts_with("HTTP/1.1 503"));
    assert!(server.page("/livez").starts_with("HTTP/1.1 200"));
    folder.put("t.npy", npy("|u1", &[2, 1], &[10, 11]));
    server.ready().await;
    assert_eq!(server.stop().await.matches("it is truncated").count(), 1);
}

#[tokio::test]
async fn many_small_files_are_each_read_once() {
    let folder = Folder::new();
    (0..2000).for_each(|at| folder.put_flat(&format!("{at}.npy"), 1, at as u8));
    let (server, client) = folder.serve(&[]).await;
    assert_eq!(first_byte(&client, "1999").await, Some(1999_u32 as u8));
    assert_eq!(server.metric(r#"reloads_total{kind="table",result="ok"}"#), 2000.0);
}

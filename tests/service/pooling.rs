//! Pooled lookups on the server's own tables. `tests/interop` holds their bits to PyTorch's.

use serde_json::json;
use tonic::Code;

use crate::{
    calls::*,
    catalog::{Folder, first_output, npy, table},
    proto::{op::Kind, *},
    raw::assert_refusal,
    server::{binary, eventually, failure},
};

fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// The table `item`, whose rows have this many bytes.
fn quantised(encoding: &str, row_bytes: usize, data: &[u8]) -> Vec<u8> {
    let shape = [data.len() / row_bytes, row_bytes];
    let header = json!({
        "__metadata__": {"item.encoding": encoding},
        "item": {"dtype": "U8", "shape": shape, "data_offsets": [0, data.len()]},
    });
    let header = serde_json::to_vec(&header).unwrap();
    [&header.len().to_le_bytes()[..], &header, data].concat()
}

/// The rows `[1, 3]` and `[10, 12.5]`, under the keys -7 and 2^50.
pub fn keyed_int8_table() -> Folder {
    let folder = Folder::new();
    let rows = [&[0, 1], &floats(&[2.0, 1.0])[..], &[0, 5], &floats(&[0.5, 10.0])].concat();
    folder.put("item.safetensors", quantised("int8_rowwise", 10, &rows));
    folder.put("item.keys.npy", npy("<i8", &[2], &data(&int64s(&[-7, 1 << 50]))));
    folder
}

/// The means of a bag with both keys, an empty one, and one with a key, an unknown id and -1.
pub fn means(op: EmbeddingBag) -> RunRequest {
    let lod = vec![LodLevel { lengths: vec![2, 0, 3], ..Default::default() }];
    let ids = Tensor { lod, ..int64s(&[-7, 1 << 50, 0, -7, -1]) };
    let op = EmbeddingBag { pool: Pool::Mean.into(), padding_id: Some(-1), ..op };
    request(Kind::EmbeddingBag(op), vec![table("item"), ids])
}

pub fn missing(missing: Missing, missing_row: i64) -> EmbeddingBag {
    EmbeddingBag { missing: missing.into(), missing_row, ..Default::default() }
}

/// What [`means`] gives, by its last row.
pub fn ending_in(last: [f32; 2]) -> Vec<u8> {
    floats(&[[5.5, 7.75], [0.0, 0.0], last].concat())
}

#[tokio::test]
async fn a_missing_key_gives_zeros_or_a_default_row_or_is_left_out() {
    let folder = keyed_int8_table();
    let (server, mut client) = folder.serve(&[]).await;
    for (op, last) in [
        (missing(Missing::Zero, 0), [0.5, 1.5]),
        (missing(Missing::Skip, 0), [1.0, 3.0]),
        (missing(Missing::Row, 1 << 50), [5.5, 7.75]),
    ] {
        let response = client.run(means(op)).await.unwrap().into_inner();
        assert_eq!(data(&response.outputs[0]), ending_in(last));
        assert_eq!(response.stats.unwrap().missing_ids, 1);
    }
    assert_eq!(server.metric(r#"missing_ids_total{table="item"}"#), 3.0);

    for (op, reason, said) in [
        (
            missing(Missing::Unspecified, 0),
            "INDEX_OUT_OF_RANGE",
            "has 0 at position 2, but table \"item\" has no such key",
        ),
        (
            missing(Missing::Row, 1),
            "INDEX_OUT_OF_RANGE",
            "missing_row is 1, but table \"item\" has no such key",
        ),
        (missing(Missing::Zero, -7), "BAD_REQUEST", "missing must be row"),
    ] {
        let refusal = client.run(means(op)).await.unwrap_err();
        assert_refusal(&refusal, Code::InvalidArgument, reason, said);
    }
}

#[tokio::test]
async fn a_quantised_table_is_described_as_the_floats_that_it_stands_for() {
    let folder = keyed_int8_table();
    let (_server, mut client) = folder.serve(&[]).await;
    let tables = client.describe(DescribeRequest {}).await.unwrap().into_inner().tables;
    let described = (tables[0].dtype(), &tables[0].shape[..], tables[0].encoding());
    assert_eq!(described, (Dtype::Float32, &[2, 2][..], Encoding::Int8Rowwise));
}

#[tokio::test]
async fn rows_too_short_for_their_encoding_are_reported_and_displace_nothing() {
    let folder = keyed_int8_table();
    let (mut server, client) = folder.serve(&[]).await;
    folder.put("item.safetensors", quantised("int8_rowwise", 8, &[0; 16]));
    server.reaches(r#"broken_files{kind="table"}"#, |files| files == 1.0).await;
    let found = first_output(&client, means(missing(Missing::Skip, 0))).await;
    assert_eq!(found.unwrap(), ending_in([1.0, 3.0]));
    assert!(server.stop().await.contains("its rows have 8 bytes"));
}

#[tokio::test]
async fn metadata_that_names_no_encoding_leaves_a_table_as_it_is() {
    let folder = Folder::new();
    folder.put("item.safetensors", quantised("utf-8", 3, b"onetwo"));
    let (mut server, client) = folder.serve(&[]).await;
    let found =
        first_output(&client, crate::catalog::gather("item", &[1], Missing::Unspecified)).await;
    assert_eq!(found.unwrap(), b"two");
    assert!(server.stop().await.contains("is taken as plain uint8"));
}

fn recipe_with(steps: &str) -> String {
    let inputs = r#"{ name = "ids", dtype = "int64", shape = ["batch", 2] },
        { name = "dense", dtype = "float32", shape = ["batch", 3] }, { name = "item", table = "item" }"#;
    format!("version = 1\noutputs = [\"out\"]\ninputs = [{inputs}]\nsteps = [{steps}]")
}

fn with_default_row(key: i64) -> String {
    let step = r#"op = "gather_rows", inputs = ["item", "ids"], outputs = ["out"]"#;
    recipe_with(&format!("{{ {step}, missing_row = {key} }}"))
}

#[test]
fn check_finds_a_default_key_that_is_absent_and_a_reshape_to_the_wrong_width() {
    let reshaped = recipe_with(
        r#"{ op = "gather_rows", inputs = ["item", "ids"], outputs = ["rows"] },
        { op = "reshape", inputs = ["rows"], outputs = ["flat"], shape = [-1, 6] },
        { op = "concat", inputs = ["flat", "dense"], outputs = ["out"], axis = 1 }"#,
    );
    for (recipe, expected) in [
        (with_default_row(5), "missing_row is 5, but table \"item\" has no such key"),
        (
            with_default_row(5).replace("missing_row = 5", "missing = \"row\""),
            "missing_row must be given",
        ),
        (reshaped, "they must agree except on axis 1"),
    ] {
        let folder = keyed_int8_table();
        folder.put("job.toml", recipe);
        let output = binary().arg("check").args(folder.flags()).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(expected), "{said}");
    }
}

#[tokio::test]
async fn new_keys_that_lack_a_recipes_default_row_wait_for_the_recipe() {
    let version = |key: i64, row: u8| {
        let keys = data(&int64s(&[key]));
        crate::catalog::safetensors(&[("item.keys", "I64", 1, &keys), ("item", "U8", 1, &[row])])
    };
    let folder = Folder::new();
    folder.put("item.safetensors", version(1, 10));
    folder.put("job.toml", with_default_row(1));
    let (server, client) = folder.serve(&[]).await;
    let inputs = vec![
        Tensor { shape: vec![1, 2], ..int64s(&[7, 8]) },
        tensor(Dtype::Float32, &[1, 3], vec![0; 12]),
    ];
    let rows =
        async || first_output(&client, crate::catalog::recipe("job", inputs.clone())).await.ok();

    folder.put("item.safetensors", version(2, 20));
    server.reaches(r#"broken_files{kind="table"}"#, |files| files == 1.0).await;
    assert_eq!(rows().await, Some(vec![10, 10]));
    folder.put("job.toml", with_default_row(2));
    eventually("the new rows are served", async || rows().await == Some(vec![20, 20])).await;
}

#[test]
fn quantize_takes_a_tables_keys_from_any_file_of_its_folder() {
    let (folder, keys) = (Folder::new(), data(&int64s(&[9, 4])));
    folder.put("item.npy", npy("<f4", &[2, 2], &floats(&[1.0, 2.0, 3.0, 4.0])));
    folder.put("ids.safetensors", crate::catalog::safetensors(&[("item.keys", "I64", 2, &keys)]));
    let quantize = || {
        let mut command = binary();
        command.current_dir(folder.0.path()).args([
            "quantize",
            "item.npy",
            "-o",
            "small.safetensors",
        ]);
        command
    };
    // The second run has the first's output beside it.
    for _ in 0..2 {
        assert!(quantize().output().unwrap().status.success());
        let written = std::fs::read(folder.0.path().join("small.safetensors")).unwrap();
        assert!(written.windows(keys.len()).any(|bytes| keys == bytes));
    }
    folder.put("item.keys.npy", npy("<i8", &[2], &keys));
    assert!(failure(&mut quantize()).contains("another file has \"item.keys\" too"));
}

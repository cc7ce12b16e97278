//! Pooled lookups on the server's own tables. `tests/interop` holds their bits to PyTorch's.

use serde_json::json;
use tonic::Code;

use crate::{
    calls::*,
    catalog::{Folder, first_output, npy, table},
    proto::{op::Kind, *},
    raw::assert_refusal,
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

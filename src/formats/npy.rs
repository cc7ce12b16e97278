//! NumPy's `.npy`, versions 1 to 3.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use npyz::{DType, Endianness, NpyHeader, Order};

use super::Entry;
use crate::{
    error::quoted,
    tensor::{Dtype, Layout, Shape, Spec},
};

/// NumPy's own limit.
const MAX_HEADER_BYTES: u64 = 10_000;

/// NumPy's letter for each dtype that it has.
const KINDS: [(char, &[Dtype]); 5] = [
    ('b', &[Dtype::Bool]),
    ('i', &[Dtype::Int8, Dtype::Int16, Dtype::Int32, Dtype::Int64]),
    ('u', &[Dtype::Uint8, Dtype::Uint16, Dtype::Uint32, Dtype::Uint64]),
    ('f', &[Dtype::Float16, Dtype::Float32, Dtype::Float64]),
    ('c', &[Dtype::Complex64, Dtype::Complex128]),
];

/// The file's one tensor, named by its stem, and the offset at which it ends.
pub fn read_header(file: &File, path: &Path) -> Result<(Vec<Entry>, u64)> {
    let mut start = Vec::new();
    file.take(12 + MAX_HEADER_BYTES).read_to_end(&mut start)?;
    let offset = match *start {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, a, b, ..] => {
            10 + usize::from(u16::from_le_bytes([a, b]))
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', 2 | 3, _, a, b, c, d, ..] => {
            12 + u32::from_le_bytes([a, b, c, d]) as usize
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', version @ 4..=255, ..] => {
            bail!("it is .npy version {version}, which is unsupported")
        }
        [0x80, ..] => bail!("it is a pickle, which is never loaded; save it with numpy.save"),
        [b'P', b'K', ..] => {
            bail!("it is a zip archive such as .npz; save each array with numpy.save")
        }
        [] | [0x93, ..] => bail!("it is truncated within its header"),
        _ => bail!("it is not a .npy file"),
    };
    let text =
        start.get(..offset).context("it is truncated within its header, or that is too long")?;
    let text = String::from_utf8_lossy(&text[if start[6] == 1 { 10 } else { 12 }..]);
    // A plain header has only its own brace and its shape's. This also bounds the parser's recursion.
    ensure!(
        text.matches(['(', '[', '{']).count() <= 2,
        "its dtype is structured, a date or a time, which is unsupported"
    );
    let text = modernised(&text);
    let prefixed = [b"\x93NUMPY\x03\x00", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()];
    let header = NpyHeader::from_reader(&prefixed.concat()[..])
        .map_err(|_| anyhow!("its header is not valid"))?;
    ensure!(!header.uses_pickled_array(), "it holds pickled objects, which are never loaded");
    let DType::Plain(descr) = header.dtype() else {
        bail!("its dtype is structured, which is unsupported")
    };
    let kind = KINDS.iter().find(|kind| descr.type_char().to_str().starts_with(kind.0));
    let dtype =
        kind.and_then(|kind| kind.1.iter().find(|dtype| dtype.bytes() == descr.size_field()));
    let dtype = dtype.with_context(|| {
        let descr = quoted(&descr.to_string());
        format!("its dtype {descr} is unsupported; bfloat16 and float8 need .safetensors")
    })?;
    let spec = Spec::new(*dtype, Shape::joined(&[header.shape()])?, Layout::RowMajor)?;
    let end = offset as u64 + spec.bytes();
    let entry = Entry {
        name: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
        offset: offset as u64,
        big_endian: descr.endianness() == Endianness::Big,
        column_major: header.order() == Order::Fortran
            && spec.shape().len() > 1
            && spec.bytes() > 0,
        spec,
    };
    Ok((vec![entry], end))
}

/// NumPy also reads Python 2's `3L`, and takes a dtype that gives no byte order as little-endian.
fn modernised(header: &str) -> String {
    let is_number = |word: &str| word.parse::<u64>().is_ok();
    let mend = |piece: &str| {
        let word = piece.trim_end_matches(['\'', '"', ',', ')']);
        let (bare, end) = (word.trim_start_matches(['=', '|']), &piece[word.len()..]);
        let is_dtype = KINDS.iter().any(|kind| bare.strip_prefix(kind.0).is_some_and(is_number));
        match word.trim().strip_suffix('L') {
            Some(dim) if is_number(dim) => format!("{dim}{end}"),
            _ if is_dtype => format!("<{bare}{end}"),
            _ => piece.to_owned(),
        }
    };
    header.split_inclusive(['\'', '"', '(', ',', ')']).map(mend).collect()
}

/// A version 1 header, padded as NumPy pads it.
pub fn header(spec: &Spec) -> Result<Vec<u8>> {
    let dtype = spec.dtype();
    let kind = KINDS.iter().find(|kind| kind.1.contains(&dtype));
    let (letter, _) =
        kind.with_context(|| format!("NumPy has no {dtype}; write a .safetensors file"))?;
    let (order, size) = (if dtype.bytes() == 1 { '|' } else { '<' }, dtype.bytes());
    let dims: String = spec.shape().iter().map(|dim| format!("{dim}, ")).collect();
    let text = format!(
        "{{'descr': '{order}{letter}{size}', 'fortran_order': False, 'shape': ({dims}), }}"
    );
    let width = (10 + text.len() + 1).next_multiple_of(64) - 11;
    Ok([
        &b"\x93NUMPY\x01\x00"[..],
        &(width as u16 + 1).to_le_bytes(),
        format!("{text:width$}\n").as_bytes(),
    ]
    .concat())
}

/// Reorders from Fortran's order, some rows at a time so that both sides stay in cache.
pub fn to_row_major(spec: &Spec, from: &[u8], to: &mut [u8]) {
    const BLOCK_ROWS: usize = 64;
    let (element, dims) = (spec.dtype().bytes() as usize, spec.shape());
    let (rows, row_bytes) = (dims[0] as usize, to.len() / dims[0] as usize);
    for (block, place) in to.chunks_mut(BLOCK_ROWS * row_bytes).enumerate() {
        for column in 0..row_bytes / element {
            // A column's number is its index with the last dim fastest; the file has the first fastest.
            let (_, reversed) =
                dims[1..].iter().rev().fold((column, 0), |(rest, reversed), &dim| {
                    (rest / dim as usize, reversed * dim as usize + rest % dim as usize)
                });
            let values =
                from[(reversed * rows + block * BLOCK_ROWS) * element..].chunks_exact(element);
            for (row, value) in place.chunks_exact_mut(row_bytes).zip(values) {
                row[column * element..][..element].copy_from_slice(value);
            }
        }
    }
}

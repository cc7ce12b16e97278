//! Reads the small text files that people write, however their editor saved them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

const MAX_BYTES: u64 = 16 << 20;

/// The text, from UTF-8 or from what a byte order mark names.
pub fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it is over 16 MiB, which is too large for a text file"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(io::Error::other("it is not UTF-8 or UTF-16 text; save it as UTF-8")),
    }
}

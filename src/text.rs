//! Reads the small text files that people write, however their editor saved them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

const MAX_BYTES: u64 = 16 << 20;

/// The text, from UTF-8 or from UTF-16 with a byte order mark, with `\n` ending each line.
pub fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it is over 16 MiB, which is too large for a text file"));
    }
    decode(&bytes).ok_or_else(|| io::Error::other("it is not UTF-8 or UTF-16 text"))
}

fn decode(bytes: &[u8]) -> Option<String> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => {
            char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect()
        }
        _ => None,
    };
    let text: String = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok()?.to_owned(),
    };
    Some(text.replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_and_line_ends_make_no_difference() {
        let saved: [&[u8]; 5] = [
            b"\xc3\xa9\nb",
            b"\xef\xbb\xbf\xc3\xa9\r\nb",
            b"\xc3\xa9\rb",
            b"\xff\xfe\xe9\0\r\0\n\0b\0",
            b"\xfe\xff\0\xe9\0\n\0b",
        ];
        assert_eq!(saved.map(decode), [(); 5].map(|()| Some("é\nb".to_owned())));
        assert_eq!([decode(b"\xe9\nb"), decode(b"\xff\xfea")], [None, None]);
    }
}

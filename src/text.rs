//! Reads what people write: times, sizes, and small text files however their editor saved them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    time::Duration,
};

const MAX_BYTES: u64 = 16 << 20;
/// Short enough that adding it to the clock cannot overflow.
const MAX_TIME: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// The text, from UTF-8 or from what a byte order mark names.
pub fn read(path: &Path) -> io::Result<String> {
    read_from(File::open(path)?)
}

pub fn read_from(file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it is over 16 MiB, which is too large for a text file"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(io::Error::other("it is not UTF-8 or UTF-16 text; save it as UTF-8")),
    }
}

/// A time such as `20s` or `1m 30s`.
pub fn time(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(time) if time <= MAX_TIME => Ok(time),
        Ok(_) => Err("expected ten years at most".to_owned()),
        Err(_) => Err("expected a time such as 20s".to_owned()),
    }
}

pub fn positive_time(text: &str) -> Result<Duration, String> {
    Some(time(text)?).filter(|time| !time.is_zero()).ok_or_else(|| "expected more than 0".into())
}

/// A positive size such as `64MiB`, `1GB` or `4096`.
pub fn size(text: &str) -> Result<u64, String> {
    match text.parse::<bytesize::ByteSize>().map(|size| size.as_u64()) {
        Ok(bytes @ 1..=0x4000_0000_0000) => Ok(bytes),
        Ok(_) => Err("expected a size from 1 byte to 64TiB".to_owned()),
        Err(_) => Err("expected a size such as 64MiB".to_owned()),
    }
}

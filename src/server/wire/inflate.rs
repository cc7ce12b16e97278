//! Inflates a compressed message a piece at a time, so that each piece can be charged for.

use std::mem;

use bytes::Bytes;
use flate2::{Decompress, FlushDecompress, Status};

use crate::error::{Result, ensure, error};

/// For `grpc-accept-encoding`.
pub const ACCEPTED: &str = "identity,deflate,gzip";
pub const PIECE_BYTES: usize = 64 << 10;
/// An inflater's tables and window, the piece that it is filling, and the one that is being read.
pub const INFLATER_BYTES: usize = (48 << 10) + 2 * PIECE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Gzip,
    /// gRPC's name for zlib's format.
    Deflate,
}

impl Encoding {
    pub fn named(name: &[u8]) -> Option<Self> {
        match name {
            b"gzip" => Some(Self::Gzip),
            b"deflate" => Some(Self::Deflate),
            _ => None,
        }
    }

    fn decoder(self) -> Decompress {
        match self {
            Self::Gzip => Decompress::new_gzip(15),
            Self::Deflate => Decompress::new(true),
        }
    }
}

pub struct Inflater {
    encoding: Encoding,
    /// `None` before and after a compressed stream, of which gzip allows several in a row.
    decoder: Option<Decompress>,
    piece: Vec<u8>,
}

impl Inflater {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, decoder: None, piece: Vec::new() }
    }

    /// Takes input until a piece is full. `None` if the input ran out first.
    pub fn next_piece(&mut self, input: &mut &[u8]) -> Result<Option<Bytes>> {
        self.piece.reserve_exact(PIECE_BYTES - self.piece.len());
        while self.piece.len() < PIECE_BYTES {
            if input.is_empty() && self.decoder.is_none() {
                return Ok(None);
            }
            let decoder = self.decoder.get_or_insert_with(|| self.encoding.decoder());
            let before = (decoder.total_in(), decoder.total_out());
            let status = decoder
                .decompress_vec(input, &mut self.piece, FlushDecompress::None)
                .map_err(|cause| error!(BadRequest, "the message cannot be inflated: {cause}"))?;
            *input = &input[(decoder.total_in() - before.0) as usize..];
            if status == Status::StreamEnd {
                self.decoder = None;
            } else if before == (decoder.total_in(), decoder.total_out()) {
                ensure!(input.is_empty(), BadRequest, "the message cannot be inflated");
                return Ok(None);
            }
        }
        Ok(Some(mem::take(&mut self.piece).into()))
    }

    /// The last piece, once all the input has been taken. Its checksum has then been verified.
    pub fn finish(&mut self) -> Result<Bytes> {
        ensure!(self.decoder.is_none(), BadRequest, "the compressed message is cut short");
        Ok(mem::take(&mut self.piece).into())
    }

    /// A message that is at hand. `None` if it is longer than `most_bytes`, which is less than a piece.
    pub fn small(encoding: Encoding, mut input: &[u8], most_bytes: usize) -> Result<Option<Bytes>> {
        let mut inflater = Self::new(encoding);
        if inflater.next_piece(&mut input)?.is_some() {
            return Ok(None);
        }
        let message = inflater.finish()?;
        Ok((message.len() <= most_bytes).then(|| Bytes::copy_from_slice(&message)))
    }
}

/// What a client does, for the tests and the fuzz targets.
#[cfg(any(test, fuzzing))]
pub fn compressed(encoding: Encoding, message: &[u8]) -> Vec<u8> {
    use std::io::Read;

    use flate2::{Compression, read};

    let mut bytes = Vec::new();
    match encoding {
        Encoding::Gzip => {
            read::GzEncoder::new(message, Compression::fast()).read_to_end(&mut bytes)
        }
        Encoding::Deflate => {
            read::ZlibEncoder::new(message, Compression::fast()).read_to_end(&mut bytes)
        }
    }
    .unwrap();
    [&[1], &(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()
}

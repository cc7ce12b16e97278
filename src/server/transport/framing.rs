//! Follows the HTTP/2 frames that a client sends, however its reads are cut. It checks nothing.

const PREFACE_BYTES: usize = 24;
const HEAD_BYTES: usize = 9;

pub struct Framing {
    head: [u8; HEAD_BYTES],
    head_filled: usize,
    payload_left: usize,
}

pub enum Stretch {
    /// Some of a payload, or of the preface.
    Payload,
    /// Some of a frame's head. Its end gives the frame's type.
    Head(Option<u8>),
}

impl Framing {
    pub fn new() -> Self {
        Self { head: [0; HEAD_BYTES], head_filled: 0, payload_left: PREFACE_BYTES }
    }

    /// Passes the first of these bytes that are of one kind, and says how many they were.
    pub fn pass(&mut self, bytes: &[u8]) -> (usize, Stretch) {
        if self.payload_left > 0 {
            let count = self.payload_left.min(bytes.len());
            self.payload_left -= count;
            return (count, Stretch::Payload);
        }
        let count = (HEAD_BYTES - self.head_filled).min(bytes.len());
        self.head[self.head_filled..][..count].copy_from_slice(&bytes[..count]);
        self.head_filled += count;
        if self.head_filled < HEAD_BYTES {
            return (count, Stretch::Head(None));
        }
        let [high, middle, low, kind, ..] = self.head;
        self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
        self.head_filled = 0;
        (count, Stretch::Head(Some(kind)))
    }
}

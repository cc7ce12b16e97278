//! Follows the length prefixes of a reply's messages as its bytes are sent.

const PREFIX_BYTES: u8 = 5;

#[derive(Default)]
pub(super) struct Boundary {
    /// How much of a prefix has passed, while that is not all of it.
    prefix_bytes: u8,
    /// The length as far as it has been read, and then what is left of the message.
    length: u32,
}

impl Boundary {
    pub fn pass(&mut self, mut bytes: &[u8]) {
        while let [byte, rest @ ..] = bytes {
            if self.prefix_bytes == 0 && self.length > 0 {
                let count = bytes.len().min(self.length as usize);
                (bytes, self.length) = (&bytes[count..], self.length - count as u32);
            } else {
                // The flag comes first, and is shifted out by the four bytes of the length.
                (bytes, self.length) = (rest, self.length << 8 | u32::from(*byte));
                self.prefix_bytes = (self.prefix_bytes + 1) % PREFIX_BYTES;
            }
        }
    }

    pub fn is_between_messages(&self) -> bool {
        self.prefix_bytes == 0 && self.length == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_of_messages_are_found_however_the_bytes_are_cut() {
        let wire = [&[0, 0, 0, 1, 2][..], &[0; 258], &[0; 5], &[0, 0, 0, 0, 1, 9]].concat();
        for size in 1..=wire.len() {
            let (mut boundary, mut sent) = (Boundary::default(), 0);
            for piece in wire.chunks(size) {
                boundary.pass(piece);
                sent += piece.len();
                assert_eq!(boundary.is_between_messages(), [263, 268, 274].contains(&sent));
            }
        }
    }
}

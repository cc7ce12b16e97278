//! Lets every gRPC client use a Unix socket.
//!
//! Many send the socket's path as `:authority`, plain (Java) or percent-encoded (Python, C++, Ruby),
//! and h2 refuses such a host before a service sees the call. Nothing here reads the authority, so it is
//! overwritten with letters. Neither its coded nor its decoded length changes, so both ends' HPACK
//! tables stay in step. The formats are those of RFC 7541.

const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// Its index in HPACK's static table.
const AUTHORITY: usize = 1;
/// The name spelt out, plain and Huffman-coded.
const NAMES: [&[u8]; 2] = [b":authority", b"\xb8\x3b\x53\x39\xec\x32\x7d\x7f"];
/// How many Huffman codes have 1, 2, 3 and so on bits, as far as printable ASCII goes.
const CODE_COUNTS: [u32; 19] = [0, 0, 0, 0, 10, 26, 32, 6, 0, 5, 3, 2, 6, 2, 3, 0, 0, 0, 3];
/// The codes of `a`, `b`, `B` and `X`, which have 5, 6, 7 and 8 bits.
const LETTERS: [u8; 4] = [0x03, 0x23, 0x5d, 0xfc];

/// Takes the flags and the start of a HEADERS frame. What is malformed is left for h2 to refuse.
pub fn mend(flags: u8, payload: &mut [u8]) {
    let skipped = usize::from(flags & PADDED != 0) + 5 * usize::from(flags & PRIORITY != 0);
    match payload.get_mut(skipped..).and_then(find) {
        Some((true, coded)) => overwrite_coded(coded),
        Some((false, plain)) => plain.fill(b'X'),
        None => {}
    }
}

/// The authority's value, and whether it is Huffman-coded.
fn find(mut block: &mut [u8]) -> Option<(bool, &mut [u8])> {
    loop {
        let (index_bits, is_literal) = match *block.first()? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let index = integer(&mut block, index_bits)?;
        if is_literal {
            let is_wanted =
                index == AUTHORITY || (index == 0 && NAMES.contains(&&*string(&mut block)?.1));
            let value = string(&mut block)?;
            if is_wanted {
                return Some(value);
            }
        }
    }
}

fn integer(block: &mut &mut [u8], prefix_bits: u32) -> Option<usize> {
    let most = (1 << prefix_bits) - 1;
    let mut value = usize::from(*block.split_off_first_mut()?) & most;
    if value < most {
        return Some(value);
    }
    for shift in [0, 7, 14] {
        let byte = *block.split_off_first_mut()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn string<'a>(block: &mut &'a mut [u8]) -> Option<(bool, &'a mut [u8])> {
    let is_coded = *block.first()? >= 0x80;
    let length = integer(block, 7)?;
    Some((is_coded, block.split_off_mut(..length)?))
}

/// Writes as many letters as there were characters, with codes that fill the same bytes.
fn overwrite_coded(coded: &mut [u8]) {
    let Some(count) = count_characters(coded) else { return };
    let bits = 8 * coded.len();
    if bits > 8 * count {
        return;
    }
    // Padding is ones.
    coded.fill(u8::MAX);
    let (mut spare_bits, mut at) = (bits - 5 * count, 0);
    for _ in 0..count {
        let extra = spare_bits.min(3);
        spare_bits -= extra;
        for shift in (0..5 + extra).rev() {
            coded[at / 8] &= !((!LETTERS[extra] >> shift & 1) << (7 - at % 8));
            at += 1;
        }
    }
}

/// The code is canonical, so the counts of its lengths are enough to find where each character ends.
fn count_characters(coded: &[u8]) -> Option<usize> {
    let (mut count, mut rank, mut length) = (0, 0, 0);
    for bit in coded.iter().flat_map(|byte| (0..8).rev().map(move |shift| byte >> shift & 1)) {
        rank = 2 * rank + u32::from(bit);
        (count, rank, length) = match rank.checked_sub(*CODE_COUNTS.get(length)?) {
            Some(later) => (count, later, length + 1),
            None => (count + 1, 0, 0),
        };
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mended(flags: u8, payload: &[u8]) -> Vec<u8> {
        let mut payload = payload.to_vec();
        mend(flags, &mut payload);
        payload
    }

    #[test]
    fn the_authority_is_found_however_it_is_named_and_nothing_else_changes() {
        let long = [&[0x41, 0x7f, 0x01][..], &[b'/'; 125]].concat();
        for (flags, start) in [
            (0, &b"\x41\x03"[..]),
            (0, b"\x3f\xe1\x1f\x83\x44\x02/a\x01\x03"),
            (0, b"\x40\x01x\x02/b\x40\x0a:authority\x03"),
            (PADDED | PRIORITY, b"\x00\x41\x01\x00\x00\x10\x11\x03"),
        ] {
            let block = |value: &[u8]| [start, value, b"\x44\x02/c"].concat();
            assert_eq!(mended(flags, &block(b"/%s")), block(b"XXX"));
        }
        assert_eq!(mended(0, &[&long[..], b"///"].concat())[3..], [b'X'; 128]);
        assert_eq!(mended(0, &long), long);
    }

    #[test]
    fn a_coded_authority_keeps_both_its_lengths() {
        // RFC 7541's coding of www.example.com.
        let example = b"\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff";
        let block = mended(0, &[b"\x41\x8c", &example[..]].concat());
        assert_eq!([example, &block[2..]].map(count_characters), [Some(15); 2]);
        assert_eq!(block[2..9], [LETTERS[3]; 7]);
    }

    #[test]
    fn any_bytes_are_survived_and_changed_only_within_one_value() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let value: Vec<u8> = (0..rng.usize(..12)).map(|_| rng.u8(..)).collect();
            let block = [&[0x41, 0x80 | value.len() as u8], &value[..], &[0x83]].concat();
            let after = mended(0, &block);
            assert_eq!(count_characters(&after[2..][..value.len()]), count_characters(&value));
            assert_eq!((&after[..2], after.last()), (&block[..2], block.last()));
            assert_eq!(mended(rng.u8(..), &value).len(), value.len());
        }
    }
}

//! Works out the byte shuffles that join or split very short rows of unequal columns, such as RGB
//! and alpha.
//!
//! Sixteen rows are a whole number of 16-byte vectors in every lane and on the wide side. So one
//! list of shuffles serves every block of 16 rows.

use crate::plan::Direction;

/// The bytes of a vector, and so the rows of a block.
pub const BLOCK: usize = 16;
/// A longer row takes more shuffles than copying its columns takes stores.
pub const MAX_ROW_BYTES: usize = 8;

/// A place in a block. The lines are the lanes in their order, and then the wide side.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spot {
    pub line: usize,
    pub offset: usize,
}

/// Bytes that a written vector takes from the vector at `from`, which lies within its block.
pub struct Pick {
    pub from: Spot,
    /// A byte with its top bit set takes nothing.
    pub mask: [u8; BLOCK],
}

pub struct Vector {
    pub to: Spot,
    pub picks: Vec<Pick>,
}

/// Every vector that is written in one block of packed rows with columns of these widths.
pub fn for_block(direction: Direction, widths: &[usize]) -> Vec<Vector> {
    let row_bytes: usize = widths.iter().sum();
    let line_bytes = |line: usize| BLOCK * widths.get(line).unwrap_or(&row_bytes);
    let in_lanes = (0..BLOCK).flat_map(|row| {
        let run = move |(line, &width): (usize, &usize)| {
            (row * width..(row + 1) * width).map(move |offset| Spot { line, offset })
        };
        widths.iter().enumerate().flat_map(run)
    });
    let in_wide = (0..).map(|offset| Spot { line: widths.len(), offset });
    let mut bytes: Vec<(Spot, Spot)> =
        in_lanes.zip(in_wide).map(|(lane, wide)| direction.orient(lane, wide)).collect();
    bytes.sort_by_key(|&(_, to)| to);

    let vector = |bytes: &[(Spot, Spot)]| {
        let mut picks: Vec<Pick> = Vec::new();
        // A line's bytes come in rising order, so a vector that starts at one misses no later one.
        for (at, &(Spot { line, offset }, _)) in bytes.iter().enumerate() {
            let holds = |pick: &Pick| pick.from.line == line && offset < pick.from.offset + BLOCK;
            let found = picks.iter().position(holds).unwrap_or_else(|| {
                let from = Spot { line, offset: offset.min(line_bytes(line) - BLOCK) };
                picks.push(Pick { from, mask: [0x80; BLOCK] });
                picks.len() - 1
            });
            picks[found].mask[at] = (offset - picks[found].from.offset) as u8;
        }
        Vector { to: bytes[0].1, picks }
    };
    bytes.chunks(BLOCK).map(vector).collect()
}

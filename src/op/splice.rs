//! The one lowering behind concat, stack, split and concat_grad: a whole, and its pieces along an
//! axis, copied one way or the other.

use smallvec::{SmallVec, smallvec};

use super::geometry::{View, copy_box, zero_padding};
use crate::{
    error::Result,
    plan::{Direction, Pass, Pattern, RowMap, RowMaps},
    tensor::{Layout, Shape},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub extent: u64,
    pub layout: Layout,
    pub wanted: bool,
}

pub type PieceList = SmallVec<[Piece; 4]>;

/// Every piece's dims are the whole's but for its extent on the axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Splice {
    pub direction: Direction,
    pub element_bytes: u64,
    pub axis: usize,
    pub whole: Shape,
    pub layout: Layout,
    pub pieces: PieceList,
}

impl Splice {
    /// Moves the row counts out of `self` and into row maps, which leaves a cache key.
    pub(super) fn take_row_counts(&mut self) -> Result<RowMaps> {
        let mut maps: RowMaps = smallvec![];
        if self.axis == 0 {
            let mut start = 0;
            for piece in &mut self.pieces {
                let rows = std::mem::take(&mut piece.extent);
                match self.direction {
                    _ if !piece.wanted => {}
                    Direction::Join => maps.push(RowMap::range(0, start, rows)),
                    Direction::Split => maps.push(RowMap::range(start, 0, rows)),
                }
                start += rows;
            }
        } else {
            maps.push(RowMap::range(0, 0, self.whole[0]));
        }
        self.whole = self.whole.with_dim(0, 0)?;
        Ok(maps)
    }

    /// On axis 0 each piece has rows of its own, and so a pass of its own. On other axes all share one.
    pub(super) fn lower(&self) -> Pattern {
        let element_bytes = self.element_bytes;
        let whole = View::new(0, &self.whole, self.layout, element_bytes);
        let mut dims: SmallVec<[u64; 9]> = self.whole[..].into();
        let (mut passes, mut moves) = (Vec::new(), Vec::new());
        let mut end_pass = |moves: &mut Vec<_>| {
            if self.direction == Direction::Join {
                zero_padding(&whole, &self.whole, moves);
            }
            passes.push(Pass::ranged(std::mem::take(moves)));
        };
        let (mut slot, mut start) = (0, 0);
        for piece in &self.pieces {
            let band = whole.starting_at(self.axis, start);
            start += piece.extent;
            if !piece.wanted {
                continue;
            }
            dims[self.axis] = piece.extent;
            let part = View::new(slot, &dims, piece.layout, element_bytes);
            slot += 1;
            match self.direction {
                Direction::Join => copy_box(&part, &band, &dims, &mut moves),
                Direction::Split => {
                    copy_box(&band, &part, &dims, &mut moves);
                    zero_padding(&part, &dims, &mut moves);
                }
            }
            if self.axis == 0 {
                end_pass(&mut moves);
            }
        }
        if self.axis != 0 {
            end_pass(&mut moves);
        }
        Pattern::new(passes)
    }
}

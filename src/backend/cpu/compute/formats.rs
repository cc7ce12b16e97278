//! Reads each format of row into lanes, and writes lanes as each float dtype.

use super::lanes::Lanes;
use crate::{
    plan::Conversion,
    prefetch::{self, LINE_BYTES},
    tensor::{Dtype, Encoding},
};

/// A way of storing a row. The methods need such a row, with the columns that they are asked for,
/// and a processor that has the lanes.
pub trait Row {
    const ELEMENT_BITS: usize;
    const ENCODING: Option<Encoding> = None;

    /// Its values from this column on, or its codes if it is quantised.
    unsafe fn load<V: Lanes>(row: *const u8, column: usize) -> V;

    /// The scale and the bias that lie this far into a quantised row.
    #[inline(always)]
    unsafe fn scale_and_bias<V: Lanes>(row: *const u8, trailer: usize) -> [V; 2] {
        // SAFETY: a quantised row ends in these two.
        unsafe {
            match Self::ENCODING {
                None => [V::splat(1.0), V::splat(0.0)],
                Some(Encoding::Int8Rowwise) => {
                    let [scale, bias] = row.add(trailer).cast::<[[u8; 4]; 2]>().read();
                    [V::splat(f32::from_le_bytes(scale)), V::splat(f32::from_le_bytes(bias))]
                }
                Some(Encoding::Int4Rowwise) => {
                    let [scale, bias] = row.add(trailer).cast::<[[u8; 2]; 2]>().read();
                    [
                        V::splat_f16(u16::from_le_bytes(scale)),
                        V::splat_f16(u16::from_le_bytes(bias)),
                    ]
                }
            }
        }
    }

    /// Its values from this column on. A quantised row gives what a bag of it alone sums to.
    #[inline(always)]
    unsafe fn values<V: Lanes>(row: *const u8, column: usize, [scale, bias]: [V; 2]) -> V {
        // SAFETY: the caller vouches for the columns.
        unsafe {
            match Self::ENCODING {
                None => Self::load(row, column),
                Some(_) => scale.fma(Self::load(row, column), V::splat(0.0).add(bias)),
            }
        }
    }

    /// The size of this many elements, without a trailer.
    #[inline(always)]
    fn bytes(columns: usize) -> usize {
        (columns * Self::ELEMENT_BITS).div_ceil(8)
    }

    /// Prefetches `bytes` from `start` on, and the trailer if there is one.
    #[inline(always)]
    fn prefetch<const LOCALITY: i32>(row: *const u8, start: usize, bytes: usize, trailer: usize) {
        for at in (0..bytes).step_by(LINE_BYTES) {
            prefetch::line::<LOCALITY>(row.wrapping_add(start + at));
        }
        prefetch::line::<LOCALITY>(row.wrapping_add(start + bytes - 1));
        if let Some(encoding) = Self::ENCODING {
            let last = trailer + encoding.trailer_bytes() as usize - 1;
            prefetch::line::<LOCALITY>(row.wrapping_add(last));
        }
    }
}

macro_rules! rows {
    ($($name:ident: $bits:literal, $encoding:expr, |$row:ident, $column:ident| $load:expr;)*) => {$(
        pub struct $name;

        impl Row for $name {
            const ELEMENT_BITS: usize = $bits;
            const ENCODING: Option<Encoding> = $encoding;

            #[inline(always)]
            unsafe fn load<V: Lanes>($row: *const u8, $column: usize) -> V {
                // SAFETY: the caller vouches for the columns.
                unsafe { $load }
            }
        }
    )*};
}

rows! {
    Float32: 32, None, |row, column| V::load_f32(row.add(4 * column));
    Float16: 16, None, |row, column| V::load_f16(row.add(2 * column));
    Bfloat16: 16, None, |row, column| V::load_bf16(row.add(2 * column));
    Int8: 8, Some(Encoding::Int8Rowwise), |row, column| V::load_u8(row.add(column));
    Int4: 4, Some(Encoding::Int4Rowwise), |row, column| V::load_u4(row, column);
}

/// Writes lanes from this column on, in a row of the conversion's result, which must have room.
#[inline(always)]
pub unsafe fn store<V: Lanes>(conversion: Conversion, values: V, row: *mut u8, column: usize) {
    // SAFETY: the caller vouches for the processor and the room.
    unsafe {
        let values = match conversion.via {
            None => values.quieted(),
            Some(Dtype::Float16) => values.quieted().round_to_f16(),
            Some(_) => values.quieted().round_to_bf16(),
        };
        match conversion.to {
            Dtype::Float32 => values.store_f32(row.add(4 * column)),
            Dtype::Float16 => values.store_f16(row.add(2 * column)),
            Dtype::Bfloat16 => values.store_bf16(row.add(2 * column)),
            Dtype::Float64 => {
                let mut singles = [0f32; 16];
                values.store_f32(singles[..V::COUNT].as_mut_ptr().cast());
                for (lane, &single) in singles[..V::COUNT].iter().enumerate() {
                    let place = row.add(8 * (column + lane)).cast::<[u8; 8]>();
                    place.write(f64::from(single).to_le_bytes());
                }
            }
            other => unreachable!("floats are never made {other}"),
        }
    }
}

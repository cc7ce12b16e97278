//! Reads each format of row into lanes, and writes lanes as each float dtype.

use super::lanes::Lanes;
use crate::{
    plan::Conversion,
    tensor::{Dtype, Encoding},
};

/// A way of storing a row. The methods need such a row, with the columns that they are asked for,
/// and a processor that has the lanes.
pub trait Row {
    const ELEMENT_BITS: usize;
    const ENCODING: Option<Encoding> = None;

    /// The vector with this number from column `first` on: values, or codes if it is quantised.
    unsafe fn load<V: Lanes>(row: *const u8, first: usize, vector: usize) -> V;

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

    /// What a loaded vector stands for. A quantised row gives what a bag of it alone sums to.
    #[inline(always)]
    unsafe fn values<V: Lanes>(loaded: V, [scale, bias]: [V; 2]) -> V {
        // SAFETY: the caller vouches for the processor.
        unsafe {
            match Self::ENCODING {
                None => loaded,
                Some(_) => scale.fma(loaded, V::splat(0.0).add(bias)),
            }
        }
    }

    /// The size of this many elements, without a trailer.
    #[inline(always)]
    fn bytes(columns: usize) -> usize {
        (columns * Self::ELEMENT_BITS).div_ceil(8)
    }
}

macro_rules! rows {
    ($($name:ident: $bits:literal, $encoding:expr, $load:ident;)*) => {$(
        pub struct $name;

        impl Row for $name {
            const ELEMENT_BITS: usize = $bits;
            const ENCODING: Option<Encoding> = $encoding;

            #[inline(always)]
            unsafe fn load<V: Lanes>(row: *const u8, first: usize, vector: usize) -> V {
                // SAFETY: the caller vouches for the columns.
                unsafe { V::$load(row.add((first + vector * V::COUNT) * ($bits / 8))) }
            }
        }
    )*};
}

rows! {
    Float32: 32, None, load_f32;
    Float16: 16, None, load_f16;
    Bfloat16: 16, None, load_bf16;
    Int8: 8, Some(Encoding::Int8Rowwise), load_u8;
}

pub struct Int4;

impl Row for Int4 {
    const ELEMENT_BITS: usize = 4;
    const ENCODING: Option<Encoding> = Some(Encoding::Int4Rowwise);

    #[inline(always)]
    unsafe fn load<V: Lanes>(row: *const u8, first: usize, vector: usize) -> V {
        // SAFETY: the caller vouches for the columns, and only a lone lane can start at an odd one.
        unsafe {
            match V::COUNT {
                1 => V::load_u4(row, first + vector),
                _ => V::load_u4(row.add(first / 2), vector * V::COUNT),
            }
        }
    }
}

/// Writes vectors to a row of the conversion's result, which must have room: side by side from column
/// `first`, but the last at column `last`.
#[inline(always)]
pub unsafe fn store<V: Lanes>(
    how: Conversion,
    vectors: &mut [V],
    row: *mut u8,
    first: usize,
    last: usize,
) {
    /// Writes each vector by a method of its own, as elements of this size.
    macro_rules! each {
        ($bytes:literal, $write:path) => {
            for (column, values) in (first..).step_by(V::COUNT).zip(&*vectors) {
                $write(values.quieted(), row.add($bytes * column.min(last)));
            }
        };
    }
    // SAFETY: the caller vouches for the processor and the room.
    unsafe {
        if let Some(via) = how.via {
            for values in &mut *vectors {
                let quiet = values.quieted();
                *values = if via == Dtype::Float16 {
                    quiet.round_to_f16()
                } else {
                    quiet.round_to_bf16()
                };
            }
        }
        match how.to {
            Dtype::Float32 => each!(4, V::store_f32),
            Dtype::Float16 => each!(2, V::store_f16),
            Dtype::Bfloat16 => each!(2, V::store_bf16),
            Dtype::Float64 => each!(8, store_f64),
            other => unreachable!("floats are never made {other}"),
        }
    }
}

#[inline(always)]
unsafe fn store_f64<V: Lanes>(values: V, to: *mut u8) {
    let singles = &mut [0f32; 16][..V::COUNT];
    // SAFETY: the lanes fit the array, and the caller vouches for the room.
    unsafe {
        values.store_f32(singles.as_mut_ptr().cast());
        for (lane, &single) in singles.iter().enumerate() {
            to.add(8 * lane).cast::<[u8; 8]>().write(f64::from(single).to_le_bytes());
        }
    }
}

//! The routines that compute. Each is written once, and compiled for every instruction set and
//! format of row. All give the same bits, since lanes never meet: each column has its own sum.
#![allow(unsafe_code)]

mod band;
mod convert;
mod formats;
mod lanes;
mod lookahead;
mod reduce;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m512};

pub use band::Band;
pub use convert::Convert;
pub use reduce::Reduce;

use self::{band::Routine, formats::Row};
use super::isa::{Isa, Vectors};
use crate::{
    plan::Format,
    tensor::{Dtype, Encoding},
};

/// The band's rows must be valid, and so must the index's.
pub unsafe fn convert(isa: Isa, work: &Convert<'_>) {
    // SAFETY: the caller vouches for the rows.
    unsafe {
        match work.band.conversion.from {
            from @ Format::Plain(dtype) if !from.fits_float32() => work.run_without_lanes(dtype),
            _ => by_format(isa, work),
        }
    }
}

/// The band must have a row for each bag, and every member that is not blank must be a valid row.
pub unsafe fn reduce(isa: Isa, work: &Reduce<'_>) {
    // SAFETY: the caller vouches for the rows.
    unsafe { by_format(isa, work) }
}

unsafe fn by_format(isa: Isa, work: &impl Routine) {
    // SAFETY: each arm names the band's own format.
    unsafe {
        match work.band().conversion.from {
            Format::Plain(Dtype::Float32) => by_width::<formats::Float32>(isa, work),
            Format::Plain(Dtype::Float16) => by_width::<formats::Float16>(isa, work),
            Format::Plain(Dtype::Bfloat16) => by_width::<formats::Bfloat16>(isa, work),
            Format::Quantised(Encoding::Int8Rowwise) => by_width::<formats::Int8>(isa, work),
            Format::Quantised(Encoding::Int4Rowwise) => by_width::<formats::Int4>(isa, work),
            Format::Plain(other) => unreachable!("float32 lanes do not hold {other}"),
        }
    }
}

/// Takes the widest lanes that the processor has and the band fills.
unsafe fn by_width<R: Row>(isa: Isa, work: &impl Routine) {
    // SAFETY: an `Isa` has only the vectors that were detected, and each arm gets enough columns.
    unsafe {
        match (work.band().columns.len(), isa.vectors()) {
            #[cfg(target_arch = "x86_64")]
            (16.., Vectors::Avx512) => work.run::<__m512, R>(),
            #[cfg(target_arch = "x86_64")]
            (8.., Vectors::Avx2 | Vectors::Avx512) => work.run::<__m256, R>(),
            (4.., _) => work.run::<[f32; 4], R>(),
            (1.., _) => work.run::<[f32; 1], R>(),
            (0, _) => {}
        }
    }
}

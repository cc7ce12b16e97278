//! A vector of float32 lanes, which is all that the kernels know of an instruction set.

use std::array::from_fn;

use half::{bf16, f16};

/// What every NaN is written as.
pub const QUIET_NAN: f32 = f32::from_bits(0x7fc0_0000);

/// Each method needs a processor that has the type's instructions. A load or a store needs
/// [`Lanes::COUNT`] elements at its address, which may have any alignment.
pub trait Lanes: Copy {
    const COUNT: usize;

    /// Runs a closure as a function of its own, with these instructions. All that uses lanes must be
    /// inlined into such a closure.
    unsafe fn compiled(work: impl FnOnce());

    unsafe fn splat(value: f32) -> Self;
    /// Of the bits of a float16.
    unsafe fn splat_f16(bits: u16) -> Self;

    unsafe fn load_f32(from: *const u8) -> Self;
    unsafe fn load_f16(from: *const u8) -> Self;
    unsafe fn load_bf16(from: *const u8) -> Self;
    unsafe fn load_u8(from: *const u8) -> Self;
    /// The nibbles from this one on, low before high. It is even, unless there is one lane.
    unsafe fn load_u4(codes: *const u8, first: usize) -> Self;

    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    unsafe fn div(self, other: Self) -> Self;
    /// `self * factor + term`, rounded once.
    unsafe fn fma(self, factor: Self, term: Self) -> Self;
    /// Its own lanes where they are greater, and else the other's.
    unsafe fn max(self, other: Self) -> Self;

    /// With [`QUIET_NAN`] for every NaN. All that follow need that done.
    unsafe fn quieted(self) -> Self;
    unsafe fn round_to_f16(self) -> Self;
    unsafe fn round_to_bf16(self) -> Self;

    unsafe fn store_f32(self, to: *mut u8);
    unsafe fn store_f16(self, to: *mut u8);
    unsafe fn store_bf16(self, to: *mut u8);
}

/// Reads `L` elements, which must be there.
#[inline(always)]
unsafe fn load<T: Copy, const L: usize>(from: *const u8, widen: impl Fn(T) -> f32) -> [f32; L] {
    // SAFETY: the caller vouches for the elements.
    unsafe { from.cast::<[T; L]>().read_unaligned() }.map(widen)
}

/// Writes `L` elements, for which there must be room.
#[inline(always)]
unsafe fn store<T, const L: usize>(lanes: [f32; L], to: *mut u8, narrow: impl Fn(f32) -> T) {
    // SAFETY: the caller vouches for the room.
    unsafe { to.cast::<[T; L]>().write_unaligned(lanes.map(narrow)) }
}

/// Plain Rust, which the compiler may still turn into the vectors that every processor of its target has.
impl<const L: usize> Lanes for [f32; L] {
    const COUNT: usize = L;

    #[inline(never)]
    unsafe fn compiled(work: impl FnOnce()) {
        work()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        [value; L]
    }

    #[inline(always)]
    unsafe fn splat_f16(bits: u16) -> Self {
        [f16::from_bits(bits).to_f32_const(); L]
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const u8) -> Self {
        // SAFETY: the caller vouches for the elements.
        unsafe { load(from, f32::from_le_bytes) }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        // SAFETY: the caller vouches for the elements.
        unsafe { load(from, |word| f16::from_le_bytes(word).to_f32_const()) }
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        // SAFETY: the caller vouches for the elements.
        unsafe { load(from, |word| f32::from_bits(u32::from(u16::from_le_bytes(word)) << 16)) }
    }

    #[inline(always)]
    unsafe fn load_u8(from: *const u8) -> Self {
        // SAFETY: the caller vouches for the elements.
        unsafe { load(from, |code: u8| f32::from(code)) }
    }

    #[inline(always)]
    unsafe fn load_u4(codes: *const u8, first: usize) -> Self {
        from_fn(|lane| {
            // SAFETY: the caller vouches for the nibbles, and this byte holds one of them.
            let byte = unsafe { codes.add((first + lane) / 2).read() };
            f32::from(byte >> ((first + lane) % 2 * 4) & 15)
        })
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        from_fn(|lane| self[lane] + other[lane])
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        from_fn(|lane| self[lane] * other[lane])
    }

    #[inline(always)]
    unsafe fn div(self, other: Self) -> Self {
        from_fn(|lane| self[lane] / other[lane])
    }

    #[inline(always)]
    unsafe fn fma(self, factor: Self, term: Self) -> Self {
        from_fn(|lane| self[lane].mul_add(factor[lane], term[lane]))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        from_fn(|lane| if self[lane] > other[lane] { self[lane] } else { other[lane] })
    }

    #[inline(always)]
    unsafe fn quieted(self) -> Self {
        self.map(|value| if value.is_nan() { QUIET_NAN } else { value })
    }

    #[inline(always)]
    unsafe fn round_to_f16(self) -> Self {
        self.map(|value| f16::from_f32_const(value).to_f32_const())
    }

    #[inline(always)]
    unsafe fn round_to_bf16(self) -> Self {
        self.map(|value| bf16::from_f32(value).to_f32())
    }

    #[inline(always)]
    unsafe fn store_f32(self, to: *mut u8) {
        // SAFETY: the caller vouches for the room.
        unsafe { store(self, to, f32::to_le_bytes) }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u8) {
        // SAFETY: the caller vouches for the room.
        unsafe { store(self, to, |value| f16::from_f32_const(value).to_le_bytes()) }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u8) {
        // SAFETY: the caller vouches for the room.
        unsafe { store(self, to, |value| bf16::from_f32(value).to_le_bytes()) }
    }
}

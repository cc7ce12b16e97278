//! Lanes in the registers of AVX2, with FMA and F16C, and of AVX-512.

use std::arch::x86_64::*;

use super::lanes::{Lanes, QUIET_NAN};

/// Implements [`Lanes`] by methods that are nothing but instructions, which its contract makes sound.
macro_rules! lanes {
    ($vector:ty, $count:literal, $features:literal; $(fn $name:ident $parameters:tt $(-> $result:ty)? $body:block)*) => {
        impl Lanes for $vector {
            const COUNT: usize = $count;

            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn compiled(work: impl FnOnce()) {
                work()
            }

            $(#[inline(always)]
            unsafe fn $name $parameters $(-> $result)? {
                // SAFETY: the caller vouches for the processor, and for the elements at any address.
                unsafe { $body }
            })*
        }
    };
}

lanes! {
    __m256, 8, "avx2,fma,f16c";

    fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
    fn splat_f16(bits: u16) -> Self { _mm256_cvtph_ps(_mm_set1_epi16(bits as i16)) }

    fn load_f32(from: *const u8) -> Self { _mm256_loadu_ps(from.cast()) }
    fn load_f16(from: *const u8) -> Self { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    fn load_bf16(from: *const u8) -> Self {
        let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
    }
    fn load_u8(from: *const u8) -> Self {
        _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)))
    }
    fn load_u4(codes: *const u8, first: usize) -> Self {
        let word = _mm256_set1_epi32(codes.add(first / 2).cast::<i32>().read_unaligned());
        let shifted = _mm256_srlv_epi32(word, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
        _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(15)))
    }

    fn add(self, other: Self) -> Self { _mm256_add_ps(self, other) }
    fn mul(self, other: Self) -> Self { _mm256_mul_ps(self, other) }
    fn div(self, other: Self) -> Self { _mm256_div_ps(self, other) }
    fn fma(self, factor: Self, term: Self) -> Self { _mm256_fmadd_ps(self, factor, term) }
    fn max(self, other: Self) -> Self { _mm256_max_ps(self, other) }

    fn quieted(self) -> Self {
        _mm256_blendv_ps(self, Self::splat(QUIET_NAN), _mm256_cmp_ps::<_CMP_UNORD_Q>(self, self))
    }
    fn round_to_f16(self) -> Self {
        _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self))
    }
    fn round_to_bf16(self) -> Self {
        let bits = _mm256_castps_si256(self);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let raised = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
        _mm256_castsi256_ps(_mm256_and_si256(raised, _mm256_set1_epi32(!0xffff)))
    }

    fn store_f32(self, to: *mut u8) { _mm256_storeu_ps(to.cast(), self) }
    fn store_f16(self, to: *mut u8) {
        _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self))
    }
    fn store_bf16(self, to: *mut u8) {
        let words = _mm256_srli_epi32::<16>(_mm256_castps_si256(self.round_to_bf16()));
        let (low, high) = (_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
        _mm_storeu_si128(to.cast(), _mm_packus_epi32(low, high))
    }
}

lanes! {
    __m512, 16, "avx512f";

    fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
    fn splat_f16(bits: u16) -> Self { _mm512_cvtph_ps(_mm256_set1_epi16(bits as i16)) }

    fn load_f32(from: *const u8) -> Self { _mm512_loadu_ps(from.cast()) }
    fn load_f16(from: *const u8) -> Self { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    fn load_bf16(from: *const u8) -> Self {
        let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
    }
    fn load_u8(from: *const u8) -> Self {
        _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())))
    }
    fn load_u4(codes: *const u8, first: usize) -> Self {
        let bytes = _mm_loadu_si64(codes.add(first / 2));
        // Each byte, and then the same shifted down, has two neighbouring codes in its low nibbles.
        let pairs = _mm_unpacklo_epi8(bytes, _mm_srli_epi16::<4>(bytes));
        _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_and_si128(pairs, _mm_set1_epi8(15))))
    }

    fn add(self, other: Self) -> Self { _mm512_add_ps(self, other) }
    fn mul(self, other: Self) -> Self { _mm512_mul_ps(self, other) }
    fn div(self, other: Self) -> Self { _mm512_div_ps(self, other) }
    fn fma(self, factor: Self, term: Self) -> Self { _mm512_fmadd_ps(self, factor, term) }
    fn max(self, other: Self) -> Self { _mm512_max_ps(self, other) }

    fn quieted(self) -> Self {
        let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self, self);
        _mm512_mask_blend_ps(is_nan, self, Self::splat(QUIET_NAN))
    }
    fn round_to_f16(self) -> Self {
        _mm512_cvtph_ps(_mm512_cvtps_ph::<NEAREST>(self))
    }
    fn round_to_bf16(self) -> Self {
        let bits = _mm512_castps_si512(self);
        let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
        let raised = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
        _mm512_castsi512_ps(_mm512_and_si512(raised, _mm512_set1_epi32(!0xffff)))
    }

    fn store_f32(self, to: *mut u8) { _mm512_storeu_ps(to.cast(), self) }
    fn store_f16(self, to: *mut u8) { _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<NEAREST>(self)) }
    fn store_bf16(self, to: *mut u8) {
        let words = _mm512_srli_epi32::<16>(_mm512_castps_si512(self.round_to_bf16()));
        _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(words))
    }
}

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

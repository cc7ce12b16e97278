//! Reads integers of any width as 64 bits, so that a `uint64` and its cast to `int64` are one value.

use super::Dtype;

#[derive(Clone, Copy)]
pub struct Integers<'a> {
    dtype: Dtype,
    data: &'a [u8],
}

/// Evaluates `$body` with `$words` as the data's elements and `$widen` as their conversion to `i64`.
macro_rules! by_width {
    ($integers:expr, |$words:ident, $widen:ident| $body:expr) => {
        by_width!($integers, $words, $widen, $body; Int8 i8, Uint8 u8, Int16 i16, Uint16 u16, Int32 i32, Uint32 u32)
    };
    ($integers:expr, $words:ident, $widen:ident, $body:expr; $($dtype:ident $word:ty),*) => {
        match $integers.dtype {
            $(Dtype::$dtype => {
                let $words = $integers.data.as_chunks().0;
                let $widen = |word| i64::from(<$word>::from_le_bytes(word));
                $body
            })*
            _ => {
                let ($words, $widen) = ($integers.data.as_chunks().0, i64::from_le_bytes);
                $body
            }
        }
    };
}

impl<'a> Integers<'a> {
    /// `None` unless the dtype is an integer's.
    pub fn new(dtype: Dtype, data: &'a [u8]) -> Option<Self> {
        dtype.is_integer().then_some(Self { dtype, data })
    }

    pub fn iter(self) -> impl ExactSizeIterator<Item = i64> + 'a {
        (0..self.data.len() / self.dtype.bytes() as usize).map(move |at| self.get(at))
    }

    /// A copy as row numbers, in which a negative entry is 2^63 or more and so beyond any table.
    pub fn to_rows(self) -> Vec<u64> {
        by_width!(self, |words, widen| words.iter().map(|&word| widen(word) as u64).collect())
    }

    pub(super) fn widen_into(self, values: &mut [i64]) {
        by_width!(self, |words, widen| {
            values.iter_mut().zip(words).for_each(|(value, &word)| *value = widen(word))
        })
    }

    /// An entry as its sender wrote it, for a message.
    pub fn exact(self, at: usize) -> i128 {
        let value = self.get(at);
        if self.dtype == Dtype::Uint64 { (value as u64).into() } else { value.into() }
    }

    fn get(self, at: usize) -> i64 {
        by_width!(self, |words, widen| widen(words[at]))
    }
}

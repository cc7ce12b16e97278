//! Converts elements between any two real dtypes, in plain Rust.
//!
//! A float is rounded once, to nearest even. A value that has to pass through a wider float on its
//! way is rounded to odd there, which keeps what the last rounding needs to know. Every NaN becomes
//! the one quiet NaN, so that all devices agree.

use half::{bf16, f16};

use super::{Dtype, Integers};

/// The elements that are widened at a time.
const CHUNK: usize = 256;

/// Integers that do not fit are cut to their low bytes. A float cannot become an integer.
pub fn convert(from: Dtype, source: &[u8], to: Dtype, target: &mut [u8]) {
    let (from_bytes, to_bytes) = (from.bytes() as usize, to.bytes() as usize);
    let (mut integers, mut floats) = ([0i64; CHUNK], [0f64; CHUNK]);
    let chunks = source.chunks(CHUNK * from_bytes).zip(target.chunks_mut(CHUNK * to_bytes));
    for (source, target) in chunks {
        let count = source.len() / from_bytes;
        let (integers, floats) = (&mut integers[..count], &mut floats[..count]);
        if from.is_float() {
            read_floats(from, source, floats);
        } else {
            match Integers::new(from, source) {
                Some(values) => values.widen_into(integers),
                None => read(source, integers, |[byte]| i64::from(byte != 0)),
            }
            if !to.is_float() {
                write_integers(integers, to, target);
                continue;
            }
            let each = floats.iter_mut().zip(&*integers);
            each.for_each(|(float, &integer)| *float = integer_as_float(from, integer, to));
        }
        write_floats(floats, to, target);
    }
}

fn read<const N: usize, T>(source: &[u8], values: &mut [T], widen: impl Fn([u8; N]) -> T) {
    values.iter_mut().zip(source.as_chunks().0).for_each(|(value, &word)| *value = widen(word));
}

fn write<const N: usize, T: Copy>(values: &[T], target: &mut [u8], narrow: impl Fn(T) -> [u8; N]) {
    let words = target.as_chunks_mut().0.iter_mut();
    words.zip(values).for_each(|(word, &value)| *word = narrow(value));
}

fn read_floats(from: Dtype, source: &[u8], floats: &mut [f64]) {
    match from {
        Dtype::Float16 => read(source, floats, |word| f16::from_le_bytes(word).to_f64()),
        Dtype::Bfloat16 => read(source, floats, |word| bf16::from_le_bytes(word).to_f64()),
        Dtype::Float32 => read(source, floats, |word| f32::from_le_bytes(word).into()),
        _ => read(source, floats, f64::from_le_bytes),
    }
}

fn write_integers(integers: &[i64], to: Dtype, target: &mut [u8]) {
    match to.bytes() {
        1 => write(integers, target, |value| (value as u8).to_le_bytes()),
        2 => write(integers, target, |value| (value as u16).to_le_bytes()),
        4 => write(integers, target, |value| (value as u32).to_le_bytes()),
        _ => write(integers, target, i64::to_le_bytes),
    }
}

fn write_floats(floats: &mut [f64], to: Dtype, target: &mut [u8]) {
    const QUIET_NAN: f64 = f64::from_bits(0x7ff8 << 48);
    floats.iter_mut().for_each(|value| *value = if value.is_nan() { QUIET_NAN } else { *value });
    match to {
        Dtype::Float16 => write(floats, target, |value| f16::from_f32(odd(value)).to_le_bytes()),
        Dtype::Bfloat16 => write(floats, target, |value| bf16::from_f32(odd(value)).to_le_bytes()),
        Dtype::Float32 => write(floats, target, |value| (value as f32).to_le_bytes()),
        _ => write(floats, target, f64::to_le_bytes),
    }
}

/// Rounded to nearest if that is the last rounding, and else to odd.
fn integer_as_float(from: Dtype, integer: i64, to: Dtype) -> f64 {
    const DROPPED: u64 = (1 << 11) - 1;
    let is_negative = from != Dtype::Uint64 && integer < 0;
    let mut magnitude = if is_negative { integer.unsigned_abs() } else { integer as u64 };
    if magnitude >> 53 == 0 {
        return integer as f64;
    }
    if to != Dtype::Float64 {
        magnitude = (magnitude | ((magnitude & DROPPED) + DROPPED)) & !DROPPED;
    }
    if is_negative { -(magnitude as f64) } else { magnitude as f64 }
}

/// Rounds toward zero, and sets the last bit if that lost anything.
fn odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs())) | 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bits(from: Dtype, source: [u8; 8], to: Dtype) -> u64 {
        let mut target = [0; 8];
        convert(from, &source, to, &mut target[..to.bytes() as usize]);
        u64::from_le_bytes(target)
    }

    #[test]
    fn a_value_just_past_a_tie_is_not_rounded_twice() {
        let float = |value: f64, to| bits(Dtype::Float64, value.to_le_bytes(), to);
        let (tie, hair) = (1.0 + 2f64.powi(-11), 2f64.powi(-40));
        assert_eq!([tie, tie + hair].map(|value| float(value, Dtype::Float16)), [0x3c00, 0x3c01]);
        assert_eq!(float(-1e300, Dtype::Bfloat16), 0xff80);
        assert_eq!(float(-1e-300, Dtype::Float16), 0x8000);
        assert_eq!(float(-f64::NAN, Dtype::Float16), 0x7e00);

        let integer = |value: i64, to| bits(Dtype::Int64, value.to_le_bytes(), to);
        let tie = (1 << 60) + (1 << 52);
        assert_eq!([tie, tie + 1].map(|value| integer(value, Dtype::Bfloat16)), [0x5d80, 0x5d81]);
        assert_eq!(integer(-(1 << 60) - (1 << 36) - 1, Dtype::Float32), 0xdd80_0001);
        assert_eq!(bits(Dtype::Uint64, [0xff; 8], Dtype::Float32), 0x5f80_0000);
    }
}

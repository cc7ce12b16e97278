//! The element that `sequence_pad` fills with.

use bytes::Bytes;
use half::{bf16, f16};

use crate::{
    error::{Result, ensure, error},
    tensor::Dtype,
};

/// The schema gives bytes. People give a number, which takes its form from the tensor's dtype.
#[derive(Clone, Debug)]
pub enum PadValue {
    /// One element, or none for zero.
    Bytes(Bytes),
    Integer(i64),
    Float(f64),
}

impl PadValue {
    pub const ZERO: Self = Self::Bytes(Bytes::new());

    pub fn element(&self, dtype: Dtype) -> Result<Bytes> {
        let (integer, float) = match *self {
            Self::Bytes(ref bytes) => {
                ensure!(
                    bytes.is_empty() || bytes.len() as u64 == dtype.bytes(),
                    BadRequest,
                    "pad_value has {} bytes, but one {dtype} has {}",
                    bytes.len(),
                    dtype.bytes()
                );
                return Ok(bytes.clone());
            }
            Self::Integer(value) => (Some(i128::from(value)), value as f64),
            Self::Float(value) => ((value.fract() == 0.0).then_some(value as i128), value),
        };
        let bits = 8 * dtype.bytes() as u32;
        let whole = |range: std::ops::Range<i128>| {
            integer.filter(|value| range.contains(value)).map(|value| value as u128)
        };
        // A number may be rounded to a float's precision, but not to infinity.
        let rounded =
            |bits: u128, is_finite: bool| (is_finite || !float.is_finite()).then_some(bits);
        let (half, brain, single) = (f16::from_f64(float), bf16::from_f64(float), float as f32);
        let value = match dtype {
            Dtype::Bool => whole(0..2),
            Dtype::Int8 | Dtype::Int16 | Dtype::Int32 | Dtype::Int64 => {
                whole(-1 << (bits - 1)..1 << (bits - 1))
            }
            Dtype::Uint8 | Dtype::Uint16 | Dtype::Uint32 | Dtype::Uint64 => whole(0..1 << bits),
            Dtype::Float16 => rounded(half.to_bits().into(), half.is_finite()),
            Dtype::Bfloat16 => rounded(brain.to_bits().into(), brain.is_finite()),
            Dtype::Float32 | Dtype::Complex64 => {
                rounded(single.to_bits().into(), single.is_finite())
            }
            Dtype::Float64 | Dtype::Complex128 => Some(float.to_bits().into()),
            Dtype::Float8E4m3fn | Dtype::Float8E5m2 => whole(0..1),
        };
        let value = value.ok_or_else(|| {
            error!(
                BadRequest,
                "pad_value {float} cannot be made a {dtype}; give its bytes as a list"
            )
        })?;
        Ok(Bytes::copy_from_slice(&value.to_le_bytes()[..dtype.bytes() as usize]))
    }
}

#[cfg(test)]
mod tests {
    use super::{PadValue::*, *};

    #[test]
    fn a_number_takes_the_dtypes_form_or_is_refused() {
        let bytes = |value: PadValue, dtype| value.element(dtype).ok().map(|bytes| bytes.to_vec());
        assert_eq!(bytes(Integer(-1), Dtype::Int16), Some(vec![0xff, 0xff]));
        assert_eq!(bytes(Float(255.0), Dtype::Uint8), Some(vec![255]));
        assert_eq!(bytes(Integer(1), Dtype::Float16), Some(vec![0x00, 0x3c]));
        assert_eq!(bytes(Float(f64::NEG_INFINITY), Dtype::Bfloat16), Some(vec![0x80, 0xff]));
        assert_eq!(bytes(Float(1.0), Dtype::Complex64), Some(vec![0, 0, 0x80, 0x3f, 0, 0, 0, 0]));
        for (value, dtype) in [
            (Integer(128), Dtype::Int8),
            (Integer(-1), Dtype::Uint64),
            (Float(0.5), Dtype::Int32),
            (Float(f64::NAN), Dtype::Int32),
            (Float(1e9), Dtype::Float16),
        ] {
            assert_eq!(bytes(value, dtype), None);
        }
    }
}

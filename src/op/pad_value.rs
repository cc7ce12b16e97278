//! The element that `sequence_pad` and `sequence_pool` fill with.

use bytes::Bytes;

use crate::{
    error::{Result, ensure, error},
    tensor::{Dtype, convert},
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
        let whole = |range: std::ops::Range<i128>| {
            integer.filter(|value| range.contains(value)).map(i128::to_le_bytes)
        };
        // A number may be rounded to a float's precision, but not to infinity.
        let rounded = |to: Dtype| {
            let (mut element, mut widened) = ([0; 16], [0; 8]);
            let own = &mut element[..to.bytes() as usize];
            convert(Dtype::Float64, &float.to_le_bytes(), to, own);
            convert(to, own, Dtype::Float64, &mut widened);
            (f64::from_le_bytes(widened).is_finite() || !float.is_finite()).then_some(element)
        };
        let value = match dtype {
            Dtype::Complex64 => rounded(Dtype::Float32),
            Dtype::Complex128 => rounded(Dtype::Float64),
            Dtype::Float8E4m3fn | Dtype::Float8E5m2 => whole(0..1),
            _ => dtype.whole_range().map_or_else(|| rounded(dtype), whole),
        };
        let value = value.ok_or_else(|| {
            let advice = if dtype.is_float() { "" } else { "; give its bytes as a list" };
            error!(BadRequest, "pad_value {float} cannot be made a {dtype}{advice}")
        })?;
        Ok(Bytes::copy_from_slice(&value[..dtype.bytes() as usize]))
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

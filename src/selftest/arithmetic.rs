//! The reference for the ops that compute, one element at a time and straight from the documented rules.

use half::{bf16, f16};

use crate::{
    op::Pool,
    tensor::{Dtype, Encoding, Tensor, product},
};

/// A real number, held exactly.
#[derive(Clone, Copy)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    pub fn read(dtype: Dtype, bytes: &[u8]) -> Self {
        let word = bytes.iter().rfold(0u64, |word, &byte| word << 8 | u64::from(byte));
        let spare = 64 - 8 * bytes.len();
        match dtype {
            Dtype::Float16 => Self::Float(f16::from_bits(word as u16).to_f64()),
            Dtype::Bfloat16 => Self::Float(bf16::from_bits(word as u16).to_f64()),
            Dtype::Float32 => Self::Float(f32::from_bits(word as u32).into()),
            Dtype::Float64 => Self::Float(f64::from_bits(word)),
            Dtype::Bool => Self::Integer((word != 0).into()),
            _ if dtype.name().starts_with("int") => {
                Self::Integer(((word << spare) as i64 >> spare).into())
            }
            _ => Self::Integer(word.into()),
        }
    }

    pub fn written_as(self, dtype: Dtype) -> Vec<u8> {
        let bits = match (self, dtype) {
            (_, Dtype::Float16) => self.float_bits(5, 10),
            (_, Dtype::Bfloat16) => self.float_bits(8, 7),
            (_, Dtype::Float32) => self.float_bits(8, 23),
            (_, Dtype::Float64) => self.float_bits(11, 52),
            (Self::Integer(value), _) => value as u64,
            (Self::Float(_), _) => unreachable!("a float is never made an integer"),
        };
        bits.to_le_bytes()[..dtype.bytes() as usize].to_vec()
    }

    /// The nearest float whose fields are this wide, with ties to even, by integer arithmetic alone.
    fn float_bits(self, exponent_bits: i32, fraction_bits: i32) -> u64 {
        let infinity = ((1u64 << exponent_bits) - 1) << fraction_bits;
        // The number is `whole * 2^scale`.
        let (is_negative, whole, scale) = match self {
            Self::Integer(value) => (value < 0, value.unsigned_abs(), 0),
            Self::Float(value) if value.is_nan() => return infinity | 1 << (fraction_bits - 1),
            Self::Float(value) => {
                let (field, fraction) =
                    (value.to_bits() >> 52 & 0x7ff, value.to_bits() % (1 << 52));
                let whole = fraction | u64::from(field > 0) << 52;
                (value.is_sign_negative(), whole.into(), field.max(1) as i32 - 1075)
            }
        };
        let sign = u64::from(is_negative) << (exponent_bits + fraction_bits);
        let Some(top) = whole.checked_ilog2() else { return sign };
        let least_exponent = 2 - (1 << (exponent_bits - 1));
        let exponent = (top as i32 + scale).max(least_exponent);
        let units = match exponent - fraction_bits - scale {
            dropped @ ..=0 => whole << -dropped,
            100.. => 0,
            dropped => (whole + (1 << (dropped - 1)) - 1 + (whole >> dropped & 1)) >> dropped,
        };
        let bits = (((exponent - least_exponent) as u128) << fraction_bits) + units;
        sign | bits.min(infinity.into()) as u64
    }
}

/// One row of a bag: a row of the table, or `None` for zeros.
#[derive(Clone, Copy)]
pub struct Member {
    pub row: Option<u64>,
    pub weight: Option<f32>,
}

/// A stored element as its value or its code, and its row's scale and bias if it is quantised.
fn element(table: &Tensor, row: u64, column: u64) -> (f32, Option<(f32, f32)>) {
    let row_bytes = table.data.len() / table.spec.shape()[0] as usize;
    let (row, column) = (&table.data[row as usize * row_bytes..][..row_bytes], column as usize);
    let float =
        |dtype: Dtype, at: usize| match Number::read(dtype, &row[at..][..dtype.bytes() as usize]) {
            Number::Float(value) => value as f32,
            Number::Integer(_) => unreachable!("only floats are pooled"),
        };
    let trailer = |dtype: Dtype| {
        let size = dtype.bytes() as usize;
        Some((float(dtype, row_bytes - 2 * size), float(dtype, row_bytes - size)))
    };
    match (table.spec.encoding(), table.spec.dtype()) {
        (None, dtype) => (float(dtype, column * dtype.bytes() as usize), None),
        (Some(Encoding::Int8Rowwise), _) => (row[column].into(), trailer(Dtype::Float32)),
        (Some(Encoding::Int4Rowwise), _) => {
            ((row[column / 2] >> (column % 2 * 4) & 15).into(), trailer(Dtype::Float16))
        }
    }
}

/// The bytes of a row for each bag.
pub fn pooled(
    table: &Tensor,
    bags: &[Vec<Member>],
    pool: Pool,
    dtype: Dtype,
    empty: f64,
) -> Vec<u8> {
    let value = |bag: &[Member], column: u64| {
        let add = |sum: f32, &Member { row, weight }: &Member| match (
            row.map_or((0.0, None), |row| element(table, row, column)),
            weight,
        ) {
            ((value, None), None) => sum + value,
            ((value, None), Some(weight)) => weight.mul_add(value, sum),
            ((code, Some((scale, bias))), weight) => {
                let weight = weight.unwrap_or(1.0);
                (weight * scale).mul_add(code, sum + weight * bias)
            }
        };
        let alone = |member: &Member| match member.row.map(|row| element(table, row, column)) {
            Some((value, None)) => value,
            _ => add(0.0, member),
        };
        let (sum, count) = (|| bag.iter().fold(0.0, add), bag.len() as f32);
        match pool {
            Pool::Sum => sum(),
            Pool::Mean => sum() / count,
            Pool::Sqrt => sum() / count.sqrt(),
            Pool::Max => {
                bag.iter().map(alone).fold(alone(&bag[0]), |max, x| if x > max { x } else { max })
            }
            Pool::First => alone(&bag[0]),
            Pool::Last => alone(&bag[bag.len() - 1]),
        }
    };
    let mut bytes = Vec::new();
    for bag in bags {
        for column in 0..product(&table.spec.shape()[1..]) {
            let result = if bag.is_empty() { empty } else { value(bag, column).into() };
            bytes.extend(Number::Float(result).written_as(dtype));
        }
    }
    bytes
}

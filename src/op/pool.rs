//! `embedding_bag` and `sequence_pool`: each bag of rows becomes one row.

use super::{
    ids::{LEFT_OUT, Missing, RowSearch, check_ids, scanned_bytes},
    operator::{Operator, Role},
    outline::{Binding, Outline},
    pad_value::PadValue,
    params::{ParamError, Params},
    validate,
};
use crate::{
    error::{Error, Result, ensure, error},
    limits::MAX_BAG_ROWS,
    plan::{Bags, Combine, Conversion, Divisor, Fill, Format, Kernel, Reduction, RowMap},
    tensor::{Dtype, Level, Lod, Tensor, product},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    Sum,
    Mean,
    Sqrt,
    Max,
    First,
    Last,
}

#[derive(Clone, Debug)]
pub struct EmbeddingBag {
    pub pool: Pool,
    pub dtype: Option<Dtype>,
    pub padding_id: Option<i64>,
    pub missing: Missing,
}

#[derive(Clone, Debug)]
pub struct SequencePool {
    pub pool: Pool,
    pub dtype: Option<Dtype>,
    pub pad_value: f64,
}

impl Operator for EmbeddingBag {
    const NAME: &str = "embedding_bag";
    const PARAMETERS: &[&str] = &["pool", "dtype", "padding_id", "missing", "missing_row"];
    const INPUTS: &[Role] = &[Role::Rows, Role::Bags, Role::Weights];
    const OUTPUTS: &[Role] = &[Role::Rows];

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        Ok(Self {
            pool: Pool::from_params(params)?,
            dtype: params.dtype()?,
            padding_id: params.integer("padding_id")?,
            missing: Missing::from_params(params)?,
        })
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let (&[table, ids] | &[table, ids, _]) = inputs else {
            let count = inputs.len();
            return Err(error!(
                BadRequest,
                "takes 2 or 3 inputs (table, ids, optionally weights), but {count} came"
            ));
        };
        check_ids(table, ids, "ids")?;
        let (shape, lod, weights) = (ids.spec.shape(), ids.spec.lod(), inputs.get(2));
        let bags = match (&shape[..], lod.levels().last()) {
            ([_] | [_, 1], Some(level)) => level.count() as u64,
            (&[bags, _], None) => bags,
            (_, level) => {
                let has = if level.is_some() { "a" } else { "no" };
                return Err(error!(
                    ShapeMismatch,
                    "input 1 (ids) has shape {shape} and {has} LoD, but must be [N] or [N, 1] \
                     with a LoD, or [bags, length] without one"
                ));
            }
        };
        weights.map_or(Ok(()), |weights| self.check_weights(weights, ids))?;
        let is_fused = weights.is_some() || table.spec.encoding().is_some();
        let reduction = self.pool.reduction(if is_fused { Combine::Fma } else { Combine::Add });
        let outline = outline(table, bags, lod, self.dtype, reduction, 0.0)?;
        self.missing.check(table)?;
        let member_bytes = if weights.is_some() { 12 } else { 8 };
        let map_bytes = product(shape).saturating_mul(member_bytes);
        // Ids without a LoD need offsets, and leaving ids out needs others.
        let map_bytes = map_bytes.saturating_add(bags.saturating_mul(16));
        Ok(Outline { map_bytes, scanned_bytes: scanned_bytes(table, product(shape)), ..outline })
    }

    fn bind(&self, inputs: &[&Tensor], _: &mut Outline) -> Result<Binding> {
        let (table, ids, &Self { pool, padding_id, missing, .. }) = (inputs[0], inputs[1], self);
        let lookup = RowSearch { table, ids, role: "ids", missing, padding_id };
        let (mut members, missing_ids) = lookup.rows()?;
        let mut weights = inputs.get(2).map(|weights| {
            weights.data.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
        });
        let mut level = match (ids.spec.lod().levels().last(), ids.spec.shape()) {
            (Some(level), _) => level.clone(),
            (None, shape) => Level::from_lengths((0..shape[0] as usize).map(|_| shape[1] as i64))?,
        };
        let leaves_out = padding_id.is_some() || (missing == Missing::Skip && missing_ids > 0);
        if leaves_out || matches!(pool, Pool::First | Pool::Last) {
            level = keep_members(pool, &level, &mut members, weights.as_mut())?;
        }
        check_lengths(&level)?;
        Ok(Binding { missing_ids, ..RowMap::bags(Bags::new(level, members, weights)).into() })
    }
}

impl EmbeddingBag {
    fn check_weights(&self, weights: &Tensor, ids: &Tensor) -> Result<()> {
        let (dtype, shape, expected) =
            (weights.spec.dtype(), weights.spec.shape(), ids.spec.shape());
        ensure!(self.pool == Pool::Sum, BadRequest, "weights go with pool sum only");
        ensure!(
            dtype == Dtype::Float32,
            DtypeMismatch,
            "input 2 (weights) must be float32, but is {dtype}"
        );
        ensure!(
            shape == expected,
            ShapeMismatch,
            "input 2 (weights) has shape {shape}, but the ids have {expected}"
        );
        let lod = weights.spec.lod();
        ensure!(
            lod.depth() == 0 || lod == ids.spec.lod(),
            BadLod,
            "input 2 (weights) has another LoD than the ids; give it theirs, or none"
        );
        Ok(())
    }
}

fn check_lengths(bags: &Level) -> Result<()> {
    let longest = if bags.end() > MAX_BAG_ROWS { bags.longest() } else { 0 };
    ensure!(
        longest <= MAX_BAG_ROWS,
        TooLarge,
        "a bag has {longest} rows, but under any flags one has {MAX_BAG_ROWS} at most"
    );
    Ok(())
}

/// Closes up the members that the bags keep, and returns the bags' new level.
fn keep_members(
    pool: Pool,
    level: &Level,
    members: &mut Vec<u64>,
    mut weights: Option<&mut Vec<f32>>,
) -> Result<Level> {
    let mut end = 0;
    let kept = Level::from_lengths(level.sequences().map(|bag| {
        let start = end;
        for at in bag.start as usize..bag.end as usize {
            match pool {
                _ if members[at] == LEFT_OUT => continue,
                Pool::First if end > start => break,
                Pool::Last => end = start,
                _ => {}
            }
            members[end] = members[at];
            weights.iter_mut().for_each(|weights| weights[end] = weights[at]);
            end += 1;
        }
        (end - start) as i64
    }))?;
    members.truncate(end);
    weights.into_iter().for_each(|weights| weights.truncate(end));
    Ok(kept)
}

impl Operator for SequencePool {
    const NAME: &str = "sequence_pool";
    const PARAMETERS: &[&str] = &["pool", "dtype", "pad_value"];
    const INPUTS: &[Role] = &[Role::Sequences];
    const OUTPUTS: &[Role] = &[Role::Rows];

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        Ok(Self {
            pool: Pool::from_params(params)?,
            dtype: params.dtype()?,
            pad_value: params.number("pad_value")?.unwrap_or(0.0),
        })
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let [input] = validate::inputs(inputs, ["the sequences"])?;
        let lod = input.spec.lod();
        let level = lod.levels().last();
        let level = level.ok_or_else(|| error!(BadLod, "input 0 must have a LoD, but has none"))?;
        let (bags, reduction) = (level.count() as u64, self.pool.reduction(Combine::Add));
        let members =
            if matches!(self.pool, Pool::First | Pool::Last) { 2 * bags } else { level.end() };
        let outline = outline(input, bags, lod, self.dtype, reduction, self.pad_value)?;
        Ok(Outline { map_bytes: members.saturating_mul(8), ..outline })
    }

    fn bind(&self, inputs: &[&Tensor], _: &mut Outline) -> Result<Binding> {
        let levels = inputs[0].spec.lod().levels();
        let level = &levels[levels.len() - 1];
        let bags = match self.pool {
            Pool::First | Pool::Last => {
                let lengths = level.sequences().map(|rows| i64::from(!rows.is_empty()));
                let members = level.sequences().filter_map(|mut rows| {
                    if self.pool == Pool::First { rows.next() } else { rows.next_back() }
                });
                Bags::new(Level::from_lengths(lengths)?, members.collect(), None)
            }
            Pool::Sum | Pool::Mean | Pool::Sqrt | Pool::Max => {
                check_lengths(level)?;
                Bags::new(level.clone(), (0..level.end()).collect(), None)
            }
        };
        Ok(RowMap::bags(bags).into())
    }
}

impl Pool {
    pub const NAMED: [(&str, Self); 6] = [
        ("sum", Self::Sum),
        ("mean", Self::Mean),
        ("sqrt", Self::Sqrt),
        ("max", Self::Max),
        ("first", Self::First),
        ("last", Self::Last),
    ];

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        Ok(params.choice("pool", &Self::NAMED)?.ok_or_else(Self::unspecified)?)
    }

    pub fn unspecified() -> Error {
        let names = Self::NAMED.map(|(name, _)| name).join(", ");
        error!(BadRequest, "pool must be given, as one of {names}")
    }

    /// `sum` is how the kinds that add rows do so. Binding leaves first and last one member at most.
    fn reduction(self, sum: Combine) -> Reduction {
        let (combine, divisor) = match self {
            Self::Sum => (sum, Divisor::One),
            Self::Mean => (sum, Divisor::Count),
            Self::Sqrt => (sum, Divisor::RootOfCount),
            Self::Max | Self::First | Self::Last => (Combine::Max, Divisor::One),
        };
        Reduction { combine, divisor }
    }
}

/// `lod` is the one whose last level, if it has any, makes the bags.
fn outline(
    rows: &Tensor,
    bags: u64,
    lod: &Lod,
    dtype: Option<Dtype>,
    reduction: Reduction,
    pad_value: f64,
) -> Result<Outline> {
    let (own, (_, row)) = (rows.spec.dtype(), validate::rows(rows)?);
    let from = Format::new(own, rows.spec.encoding());
    if !from.fits_float32() {
        let hint = match rows.table.as_ref().filter(|_| own == Dtype::Uint8) {
            Some(_) => "; a quantised table needs its encoding in its file's metadata",
            None => "",
        };
        return Err(error!(
            DtypeMismatch,
            "input 0 must be float32, float16 or bfloat16, but is {own}{hint}"
        ));
    }
    let dtype = dtype.unwrap_or(own);
    ensure!(
        dtype.is_float(),
        DtypeMismatch,
        "dtype must be float16, bfloat16, float32 or float64, but is {dtype}"
    );
    let fill = Fill::repeating(&PadValue::Float(pad_value).element(dtype)?);
    let output = validate::row_output(dtype, &[bags], row)?.with_lod(lod.outer())?;
    let kernel = Kernel::Reduce(Conversion::new(from, dtype), reduction);
    Outline::of_computed_rows(row, kernel, Some(fill), output)
}

//! Builds an op from its name and named parameters, as recipes and other protocols give them.

use serde_json::Value;

use super::{Like, Missing, Op, PadValue, Pieces, Truncate};
use crate::{
    error::{Error, Result, error, quoted},
    metrics::OpLabel,
    tensor::{Layout, Level, Lod, Shape},
};

#[derive(Clone, Debug)]
pub enum Param {
    Integer(i64),
    Float(f64),
    Bool(bool),
    Text(String),
    List(Vec<Param>),
}

impl Param {
    /// For where every value is text: `1`, `-inf`, `true`, `zero`, `2,3` or `[[2,3],[4,3]]`.
    pub fn from_text(text: &str) -> Self {
        fn from_json(value: Value) -> Param {
            match value {
                Value::Bool(value) => Param::Bool(value),
                Value::Array(items) => Param::List(items.into_iter().map(from_json).collect()),
                other => {
                    other.as_i64().map_or_else(|| Param::Text(other.to_string()), Param::Integer)
                }
            }
        }
        let listed =
            || serde_json::from_str(text).or_else(|_| serde_json::from_str(&format!("[{text}]")));
        (text.parse().map(Self::Integer).ok())
            .or_else(|| text.parse().map(Self::Float).ok())
            .or_else(|| listed().map(from_json).ok())
            .unwrap_or_else(|| Self::Text(text.to_owned()))
    }
}

/// An error, and the name of the parameter that it is about.
#[derive(Debug)]
pub struct ParamError(pub Option<String>, pub Error);

struct Params {
    given: Vec<(String, Param)>,
    /// The names that the op has asked for.
    known: Vec<&'static str>,
}

impl Op {
    pub fn from_params(name: &str, given: Vec<(String, Param)>) -> Result<Self, ParamError> {
        let mut names: Vec<&String> = given.iter().map(|(name, _)| name).collect();
        names.sort();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(ParamError(
                None,
                error!(BadRequest, "the parameter {} is given twice", quoted(pair[0])),
            ));
        }
        let mut params = Params { given, known: Vec::new() };
        let op = params.op(name)?;
        let Some((extra, _)) = params.given.pop() else { return Ok(op) };
        let known = if params.known.is_empty() { "none".into() } else { params.known.join(", ") };
        let error =
            error!(BadRequest, "{name} has no parameter {}; it takes {known}", quoted(&extra));
        Err(ParamError(Some(extra), error))
    }
}

impl Params {
    fn op(&mut self, name: &str) -> Result<Op, ParamError> {
        let whole = |error| ParamError(None, error);
        let label = OpLabel::OPS.into_iter().find(|label| label.name() == name);
        Ok(match label.unwrap_or(OpLabel::Unknown) {
            OpLabel::Concat => Op::Concat {
                axis: self.axis()?,
                output_layout: self
                    .choice("output_layout", &Layout::ALL.map(|each| (each.key(), each)))?,
            },
            OpLabel::Split => {
                let axis = self.axis()?;
                let pieces = match (self.integer("parts")?, self.integers("sections")?) {
                    (Some(parts), None) => Pieces::Parts(parts),
                    (None, Some(sections)) => Pieces::Sections(sections),
                    _ => return Err(whole(error!(BadRequest, "split takes parts or sections"))),
                };
                Op::Split { axis, pieces, skip: self.integers("skip")?.unwrap_or_default() }
            }
            OpLabel::ConcatGrad => Op::ConcatGrad {
                axis: self.axis()?,
                like: self.take("like", "a list of shapes", like)?.unwrap_or_default(),
                skip: self.integers("skip")?.unwrap_or_default(),
            },
            OpLabel::Stack => Op::Stack { axis: self.axis()? },
            OpLabel::GatherRows => {
                let choices = [("refuse", Missing::Refuse), ("zero", Missing::Zero)];
                Op::GatherRows {
                    missing: self.choice("missing", &choices)?.unwrap_or(Missing::Refuse),
                }
            }
            OpLabel::ScatterRows => Op::ScatterRows {
                rows: self
                    .integer("rows")?
                    .ok_or_else(|| whole(error!(BadRequest, "scatter_rows needs rows")))?,
            },
            OpLabel::RepeatRows => Op::RepeatRows,
            OpLabel::SequenceToBatch => Op::SequenceToBatch { reverse: self.reverse()? },
            OpLabel::BatchToSequence => {
                let level = match (self.integers("offsets")?, self.integers("lengths")?) {
                    (Some(offsets), None) => Level::from_offsets(offsets),
                    (None, Some(lengths)) => Level::from_lengths(lengths.into_iter()),
                    _ => Err(error!(BadRequest, "batch_to_sequence takes offsets or lengths")),
                };
                Op::BatchToSequence {
                    reverse: self.reverse()?,
                    lod: Lod::single(level.map_err(whole)?),
                }
            }
            OpLabel::SequenceConcat => Op::SequenceConcat,
            OpLabel::SequencePad => {
                let choices = [
                    ("refuse", Truncate::Refuse),
                    ("keep_first", Truncate::KeepFirst),
                    ("keep_last", Truncate::KeepLast),
                ];
                Op::SequencePad {
                    length: self.integer("length")?,
                    pad_value: (self.take(
                        "pad_value",
                        "a number, or a list of bytes",
                        pad_value,
                    )?)
                    .unwrap_or(PadValue::ZERO),
                    truncate: self.choice("truncate", &choices)?.unwrap_or(Truncate::Refuse),
                }
            }
            OpLabel::SequenceUnpad => Op::SequenceUnpad,
            _ => {
                let ops = OpLabel::OPS.map(OpLabel::name).join(", ");
                return Err(whole(error!(
                    BadRequest,
                    "there is no op {}; there are {ops}",
                    quoted(name)
                )));
            }
        })
    }

    fn take<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        read: impl FnOnce(Param) -> Option<T>,
    ) -> Result<Option<T>, ParamError> {
        self.known.push(name);
        let Some(at) = self.given.iter().position(|(key, _)| key == name) else { return Ok(None) };
        let wrong =
            || ParamError(Some(name.into()), error!(BadRequest, "{name} must be {expected}"));
        read(self.given.remove(at).1).map(Some).ok_or_else(wrong)
    }

    fn integer(&mut self, name: &'static str) -> Result<Option<i64>, ParamError> {
        self.take(name, "an integer", integer)
    }

    fn integers(&mut self, name: &'static str) -> Result<Option<Vec<i64>>, ParamError> {
        self.take(name, "a list of integers", |param| list(param, integer))
    }

    fn axis(&mut self) -> Result<i64, ParamError> {
        Ok(self.integer("axis")?.unwrap_or(0))
    }

    fn reverse(&mut self) -> Result<bool, ParamError> {
        let read = |param| if let Param::Bool(value) = param { Some(value) } else { None };
        Ok(self.take("reverse", "true or false", read)?.unwrap_or(false))
    }

    /// The schema's spelling, as in `MISSING_ZERO`, is taken too.
    fn choice<T: Copy>(
        &mut self,
        name: &'static str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, ParamError> {
        let names: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
        self.take(name, &format!("one of {}", names.join(", ")), |param| {
            let Param::Text(text) = param else { return None };
            let text = text.to_ascii_lowercase();
            let prefix = format!("{}_", name.trim_start_matches("output_"));
            let text = text.strip_prefix(&prefix).unwrap_or(&text);
            choices.iter().find(|choice| choice.0 == text).map(|choice| choice.1)
        })
    }
}

fn integer(param: Param) -> Option<i64> {
    if let Param::Integer(value) = param { Some(value) } else { None }
}

fn list<T>(param: Param, each: impl FnMut(Param) -> Option<T>) -> Option<Vec<T>> {
    match param {
        Param::List(items) => items.into_iter().map(each).collect(),
        lone => [lone].into_iter().map(each).collect(),
    }
}

fn like(param: Param) -> Option<Vec<Like>> {
    list(param, |dims| {
        Some(Like { shape: Shape::from_signed(&list(dims, integer)?).ok()?, lod: Lod::NONE })
    })
}

fn pad_value(param: Param) -> Option<PadValue> {
    match param {
        Param::Integer(value) => Some(PadValue::Integer(value)),
        Param::Float(value) => Some(PadValue::Float(value)),
        Param::Bool(value) => Some(PadValue::Integer(value.into())),
        bytes => {
            Some(PadValue::Bytes(list(bytes, |byte| u8::try_from(integer(byte)?).ok())?.into()))
        }
    }
}

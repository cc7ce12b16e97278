//! Measures what a message will take once decoded, before it is.
//!
//! Two bytes on the wire can decode to a structure of two hundred, so a message of legal size could
//! otherwise take gigabytes that the budget never saw.

use super::{
    Failure,
    fields::{Value, field},
};
use crate::{
    error::{Error, Result, error},
    limits::{MAX_INPUTS, MAX_LOD_LEVELS, MAX_OUTPUTS, MAX_RANK, MAX_STEPS},
};

/// The largest decoded message, three times over: a vector doubles, and holds its old block while it moves.
const MESSAGE_BYTES: u64 = 960;
/// The same for an integer, which also covers lengths that become offsets.
const INTEGER_BYTES: u64 = 24;
/// The same for a string, and for its place in a program's table of names.
const STRING_BYTES: u64 = 160;
/// The same for an element of a list of strings, with its length and the allocator's least size.
const WORD_BYTES: u64 = 112;

/// The fields of one message that take memory to decode; `bytes` fields share the message's.
pub struct Schema(&'static [Field]);

struct Field {
    numbers: &'static [u64],
    kind: Kind,
    /// The most that one message may have, and what they are called.
    limit: Option<(usize, &'static str)>,
}

enum Kind {
    Integers,
    /// Floats, which take as many bytes decoded as on the wire.
    Floats,
    /// An entry in a list of `bytes`.
    Bytes,
    /// An entry in a map of parameters.
    Parameter,
    Text,
    /// An element of a tensor of strings, which is copied once more into the tensor's bytes.
    Word,
    Message(&'static Schema),
}

const fn any(numbers: &'static [u64], kind: Kind) -> Field {
    Field { numbers, kind, limit: None }
}

const fn at_most(numbers: &'static [u64], kind: Kind, limit: usize, name: &'static str) -> Field {
    Field { numbers, kind, limit: Some((limit, name)) }
}

const fn dims(numbers: &'static [u64]) -> Field {
    at_most(numbers, Kind::Integers, MAX_RANK, "dims")
}

const fn lod(numbers: &'static [u64]) -> Field {
    at_most(numbers, Kind::Message(&LOD_LEVEL), MAX_LOD_LEVELS, "LoD levels")
}

const fn parameters(numbers: &'static [u64]) -> Field {
    at_most(numbers, Kind::Parameter, MAX_INPUTS, "parameters")
}

const LOD_LEVEL: Schema = Schema(&[any(&[1, 2], Kind::Integers)]);
const SHARED_MEMORY: Schema = Schema(&[any(&[1], Kind::Text)]);
const VALUES: Schema =
    Schema(&[any(&[1], Kind::Integers), any(&[2], Kind::Floats), any(&[3], Kind::Word)]);
const TENSOR: Schema = Schema(&[
    dims(&[3]),
    lod(&[4]),
    any(&[1, 8], Kind::Text),
    any(&[9], Kind::Message(&SHARED_MEMORY)),
    any(&[10], Kind::Message(&VALUES)),
]);
const SPLIT: Schema =
    Schema(&[at_most(&[3], Kind::Integers, MAX_OUTPUTS, "sections"), any(&[4], Kind::Integers)]);
const LIKE: Schema = Schema(&[dims(&[1]), lod(&[2])]);
const CONCAT_GRAD: Schema = Schema(&[
    at_most(&[2], Kind::Message(&LIKE), MAX_OUTPUTS, "entries in like"),
    any(&[3], Kind::Integers),
]);
const BATCH_TO_SEQUENCE: Schema = Schema(&[lod(&[2])]);
const RESHAPE: Schema = Schema(&[dims(&[1])]);
const OP: Schema = Schema(&[
    any(&[2], Kind::Message(&SPLIT)),
    any(&[3], Kind::Message(&CONCAT_GRAD)),
    any(&[9], Kind::Message(&BATCH_TO_SEQUENCE)),
    any(&[16], Kind::Message(&RESHAPE)),
    any(&[19], Kind::Message(&Schema(&[any(&[1], Kind::Floats)]))),
    any(&[20], Kind::Message(&Schema(&[any(&[5, 6], Kind::Floats)]))),
]);
const STEP: Schema = Schema(&[
    any(&[1], Kind::Message(&OP)),
    at_most(&[2], Kind::Text, MAX_INPUTS, "input names"),
    at_most(&[3], Kind::Text, MAX_OUTPUTS, "output names"),
]);
const PROGRAM: Schema = Schema(&[
    at_most(&[1], Kind::Message(&STEP), MAX_STEPS, "steps"),
    at_most(&[2], Kind::Text, MAX_OUTPUTS, "output names"),
]);
pub const RUN_REQUEST: Schema = Schema(&[
    at_most(&[1], Kind::Message(&TENSOR), MAX_INPUTS, "inputs"),
    any(&[2], Kind::Message(&OP)),
    any(&[3], Kind::Message(&PROGRAM)),
    any(&[4], Kind::Text),
    at_most(&[6], Kind::Message(&SHARED_MEMORY), MAX_OUTPUTS, "output regions"),
]);

const PARAMETER: Schema =
    Schema(&[any(&[1], Kind::Text), any(&[2], Kind::Message(&Schema(&[any(&[3], Kind::Text)])))]);
const CONTENTS: Schema = Schema(&[
    any(&[1, 2, 3, 4, 5], Kind::Integers),
    any(&[6, 7], Kind::Floats),
    any(&[8], Kind::Word),
]);
const INFER_INPUT: Schema = Schema(&[
    any(&[1, 2], Kind::Text),
    dims(&[3]),
    parameters(&[4]),
    any(&[5], Kind::Message(&CONTENTS)),
]);
const INFER_OUTPUT: Schema = Schema(&[any(&[1], Kind::Text), parameters(&[2])]);
/// Each LoD level is a tensor of its own there.
const MAX_INFER_TENSORS: usize = MAX_INPUTS * (1 + MAX_LOD_LEVELS);
pub const INFER_REQUEST: Schema = Schema(&[
    any(&[1, 2, 3], Kind::Text),
    parameters(&[4]),
    at_most(&[5], Kind::Message(&INFER_INPUT), MAX_INFER_TENSORS, "inputs"),
    at_most(&[6], Kind::Message(&INFER_OUTPUT), MAX_INFER_TENSORS, "outputs"),
    at_most(&[7], Kind::Bytes, MAX_INFER_TENSORS, "raw inputs"),
]);

/// The bytes that decoding a message takes at most. One that passes a fixed limit is refused, and one
/// that is malformed ends its call.
pub fn measure(schema: &Schema, mut message: &[u8]) -> Result<u64, Failure> {
    let mut counts = [0usize; 6];
    let mut bytes = 0;
    while !message.is_empty() {
        let (number, value) = field(&mut message).map_err(Failure::Call)?;
        let Some(at) = schema.0.iter().position(|field| field.numbers.contains(&number)) else {
            continue;
        };
        let (count, size) = match (&schema.0[at].kind, value) {
            (Kind::Integers, Value::Delimited(packed)) => {
                let count = packed.iter().filter(|&&byte| byte < 0x80).count();
                (count, count as u64 * INTEGER_BYTES)
            }
            (Kind::Floats, Value::Delimited(packed)) => (1, 3 * packed.len() as u64),
            (Kind::Bytes, _) => (1, STRING_BYTES),
            // A tree's first node has room for eleven.
            (Kind::Parameter, Value::Delimited(body)) => {
                (1, MESSAGE_BYTES + measure(&PARAMETER, body)?)
            }
            (Kind::Text, Value::Delimited(text)) => (1, STRING_BYTES + text.len() as u64),
            (Kind::Word, Value::Delimited(text)) => (1, WORD_BYTES + 2 * text.len() as u64),
            (Kind::Message(inner), Value::Delimited(body)) => match measure(inner, body) {
                Ok(size) => (1, MESSAGE_BYTES + size),
                Err(Failure::Request(excess)) => {
                    return Err(locate(excess, &schema.0[at], counts[at]).into());
                }
                Err(malformed) => return Err(malformed),
            },
            // An unpacked integer, or a wrong wire type that the decoder will refuse.
            _ => (1, INTEGER_BYTES),
        };
        counts[at] += count;
        bytes += size;
        if let Some((limit, name)) = schema.0[at].limit.filter(|(limit, _)| counts[at] > *limit) {
            return Err(
                error!(BadRequest, "there are more {name} than the limit of {limit}").into()
            );
        }
    }
    Ok(bytes)
}

fn locate(excess: Error, field: &Field, position: usize) -> Error {
    match field.limit {
        Some((_, "inputs")) => excess.within(format_args!("input {position}")),
        Some((_, name)) => excess.within(format_args!("position {position} of the {name}")),
        None => excess,
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_reflect::{DescriptorPool, Kind as Reflected, MessageDescriptor};

    use super::*;
    use crate::server::wire::{inference, proto};

    /// Whether decoding a message of this type can allocate.
    fn allocates(message: &MessageDescriptor) -> bool {
        message.fields().any(|field| match field.kind() {
            Reflected::Message(inner) => field.is_list() || allocates(&inner),
            kind => field.is_list() || kind == Reflected::String,
        })
    }

    fn assert_covers(schema: &Schema, message: &MessageDescriptor) {
        for field in message.fields() {
            let rule = schema.0.iter().find(|rule| rule.numbers.contains(&field.number().into()));
            match (field.kind(), rule.map(|rule| &rule.kind)) {
                (Reflected::Message(inner), Some(Kind::Message(rules))) => {
                    assert_covers(rules, &inner)
                }
                (Reflected::Message(inner), None) if !field.is_list() && !allocates(&inner) => {}
                (Reflected::Message(inner), Some(Kind::Parameter)) => {
                    assert_covers(&PARAMETER, &inner)
                }
                (Reflected::String, Some(Kind::Text))
                | (Reflected::Bytes, Some(Kind::Bytes))
                | (Reflected::String | Reflected::Bytes, Some(Kind::Word))
                | (Reflected::Float | Reflected::Double, Some(Kind::Floats)) => {}
                (
                    Reflected::Int64
                    | Reflected::Int32
                    | Reflected::Uint64
                    | Reflected::Uint32
                    | Reflected::Bool,
                    Some(Kind::Integers),
                ) => {}
                (kind, None)
                    if !field.is_list()
                        && !matches!(kind, Reflected::Message(_) | Reflected::String) => {}
                _ => panic!("the pre-scan has no fitting rule for {}", field.full_name()),
            }
        }
    }

    #[test]
    fn every_field_that_allocates_has_a_rule() {
        let pool = DescriptorPool::decode(proto::DESCRIPTORS).unwrap();
        assert_covers(
            &RUN_REQUEST,
            &pool.get_message_by_name("tensorsplice.v1.RunRequest").unwrap(),
        );
        assert_covers(
            &INFER_REQUEST,
            &pool.get_message_by_name("inference.ModelInferRequest").unwrap(),
        );
    }

    #[test]
    fn a_list_is_charged_for_both_its_blocks_while_it_doubles() {
        use inference::model_infer_request::{InferInputTensor, InferRequestedOutputTensor};
        for (schema, number, entry_bytes) in [
            (&RUN_REQUEST, 1, size_of::<proto::Tensor>()),
            (&PROGRAM, 1, size_of::<proto::Step>()),
            (&STEP, 2, size_of::<String>()),
            (&VALUES, 3, size_of::<String>()),
            (&CONTENTS, 8, size_of::<bytes::Bytes>()),
            (&INFER_REQUEST, 5, size_of::<InferInputTensor>()),
            (&INFER_REQUEST, 6, size_of::<InferRequestedOutputTensor>()),
        ] {
            let empty_entries = [number << 3 | 2, 0].repeat(65);
            let measured = measure(schema, &empty_entries).map_err(Failure::into_error).unwrap();
            assert!(measured >= (64 + 128) * entry_bytes as u64, "{entry_bytes} bytes each");
        }
    }

    #[test]
    fn a_shape_past_the_rank_limit_is_refused_by_its_input() {
        let tensor = |rank| proto::Tensor { shape: vec![1; rank], ..Default::default() };
        let request =
            proto::RunRequest { inputs: vec![tensor(9), tensor(10)], ..Default::default() };
        let excess = measure(&RUN_REQUEST, &request.encode_to_vec()).unwrap_err().into_error();
        assert_eq!(excess.message(), "input 1: there are more dims than the limit of 9");
    }
}

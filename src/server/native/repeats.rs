//! Knows a `RunRequest` that differs from an earlier one only in its tensors' bytes.
//!
//! Callers send the same shapes again and again, and decoding and checking a small request costs
//! twenty times what running it does. If every byte is the same outside the `data` fields that a
//! template leaves open, so is the outcome of all that, so a message is compared with what is left
//! of the earlier one.

use std::{ops::Range, rc::Rc};

use bytes::Bytes;
use foldhash::HashMap;

use crate::engine::{Engine, Filled, Request, Template};

const MAX_SKELETON_BYTES: usize = 2 << 10;
const MAX_REPEATS: usize = 256;
const MAX_OF_ONE_LENGTH: usize = 4;
/// Learning a request costs as much as serving it, so callers that never repeat pay only this often.
const LEARN_EVERY: u32 = 32;

pub struct Repeat {
    pub template: Template,
    /// The message without the data that is left open, which lies in these ranges.
    skeleton: Vec<u8>,
    data: Vec<Range<usize>>,
}

/// One I/O thread's, by the length of the message.
#[derive(Default)]
pub struct Repeats {
    known: HashMap<usize, Vec<Rc<Repeat>>>,
    count: usize,
    misses: u32,
}

impl Repeat {
    fn new(engine: &Engine, message: &[u8], request: &Request) -> Option<Self> {
        let (mut skeleton, mut data, mut end) = (Vec::new(), Vec::new(), 0);
        let open = Template::open_inputs(request);
        let open = open.iter().map(|&at| &request.inputs[at]);
        let data_bytes: usize = open.clone().map(|input| input.data.len()).sum();
        message.len().checked_sub(data_bytes).filter(|&bytes| bytes <= MAX_SKELETON_BYTES)?;
        for input in open {
            // Decoding leaves data where it lies in the message.
            let start = if input.data.is_empty() {
                end
            } else {
                input.data.as_ptr().addr().checked_sub(message.as_ptr().addr())?
            };
            skeleton.extend_from_slice(message.get(end..start)?);
            end = start + input.data.len();
            data.push(start..end);
        }
        skeleton.extend_from_slice(message.get(end..)?);
        Some(Self { template: engine.template(request)?, skeleton, data })
    }

    /// For a message of the same length.
    fn matches(&self, message: &[u8]) -> bool {
        let (mut rest, mut end) = (&self.skeleton[..], 0);
        let same = self.data.iter().all(|data| {
            let between = &message[std::mem::replace(&mut end, data.end)..data.start];
            rest.split_off(..between.len()) == Some(between)
        });
        same && rest == &message[end..]
    }

    /// `start` is where the request lies in the message.
    pub fn fill(&self, engine: &Engine, message: &Bytes, start: usize) -> Option<Filled<'_>> {
        let data = self.data.iter().map(|data| message.slice(start + data.start..start + data.end));
        self.template.fill(engine, data.collect())
    }
}

impl Repeats {
    pub fn find(&self, message: &[u8]) -> Option<Rc<Repeat>> {
        self.known.get(&message.len())?.iter().find(|repeat| repeat.matches(message)).cloned()
    }

    /// Takes a message that [`Repeats::find`] did not know, and what it was decoded to.
    pub fn learn(&mut self, engine: &Engine, message: &[u8], request: &Request) {
        self.misses = (self.misses + 1) % LEARN_EVERY;
        let Some(repeat) =
            (self.misses == 0).then(|| Repeat::new(engine, message, request)).flatten()
        else {
            return;
        };
        if self.count == MAX_REPEATS {
            *self = Self::default();
        }
        let same_length = self.known.entry(message.len()).or_default();
        same_length.truncate(MAX_OF_ONE_LENGTH - 1);
        same_length.insert(0, Rc::new(repeat));
        self.count += 1;
    }
}

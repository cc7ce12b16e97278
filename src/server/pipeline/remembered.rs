//! Knows a plain op's `RunRequest` that differs from an earlier one only in its tensors' bytes.
//!
//! Decoding and checking a small concat costs many times what running it does. Its plan depends on
//! nothing but the rest of the message, its skeleton, so one that has been seen needs neither again.

use std::rc::Rc;

use bytes::Bytes;
use foldhash::HashMap;
use metrics::Counter;

use crate::{
    backend::Inputs,
    engine::Template,
    server::wire::fields::{Value, field},
};

const MAX_SKELETON_BYTES: usize = 2 << 10;
const MAX_TEMPLATES: usize = 256;
/// `RunRequest.inputs`, `RunRequest.op` and `Tensor.data`.
const INPUTS: u64 = 1;
const OP: u64 = 2;
const DATA: u64 = 6;

/// A message without its tensors' data.
pub struct Skeleton(Vec<u8>);

pub struct Recalled {
    pub template: Rc<Template>,
    pub inputs: Inputs,
}

/// One I/O thread's.
pub struct Remembered {
    templates: HashMap<Vec<u8>, Rc<Template>>,
    scratch: Vec<u8>,
    hits: Counter,
}

impl Default for Remembered {
    fn default() -> Self {
        Self {
            templates: HashMap::default(),
            scratch: Vec::new(),
            hits: crate::metrics::remembered_requests(),
        }
    }
}

impl Remembered {
    /// Else gives what the message may be remembered by, if it is an op's and short enough.
    pub fn recall(&mut self, message: &Bytes) -> Result<Recalled, Option<Skeleton>> {
        let inputs = self.take_apart(message).ok_or(None)?;
        let Some(template) = self.templates.get(&self.scratch) else {
            return Err(Some(Skeleton(self.scratch.clone())));
        };
        self.hits.increment(1);
        Ok(Recalled { template: Rc::clone(template), inputs })
    }

    pub fn learn(&mut self, skeleton: Skeleton, template: Template) {
        if self.templates.len() == MAX_TEMPLATES {
            self.templates.clear();
        }
        self.templates.insert(skeleton.0, Rc::new(template));
    }

    /// Gives the data, and leaves the skeleton in `scratch`. That keeps the data's lengths, so equal
    /// skeletons are of messages that differ in nothing else.
    fn take_apart(&mut self, message: &Bytes) -> Option<Inputs> {
        let mut rest = &message[..];
        std::iter::from_fn(|| (!rest.is_empty()).then(|| field(&mut rest).ok())?)
            .find(|(number, _)| *number == OP)?;
        let (mut inputs, mut rest, mut copied) = (Inputs::new(), &message[..], 0);
        self.scratch.clear();
        while !rest.is_empty() {
            let (INPUTS, Value::Delimited(mut tensor)) = field(&mut rest).ok()? else { continue };
            // Encoders write a tensor's data last, and then no other payload overrides it.
            let mut last = field(&mut tensor).ok()?;
            while !tensor.is_empty() {
                last = field(&mut tensor).ok()?;
            }
            let (DATA, Value::Delimited(data)) = last else { return None };
            let end = message.len() - rest.len();
            self.keep(&message[copied..end - data.len()])?;
            inputs.push(message.slice(end - data.len()..end));
            copied = end;
        }
        self.keep(&message[copied..]).map(|()| inputs)
    }

    fn keep(&mut self, bytes: &[u8]) -> Option<()> {
        let fits = self.scratch.len() + bytes.len() <= MAX_SKELETON_BYTES;
        fits.then(|| self.scratch.extend_from_slice(bytes))
    }
}

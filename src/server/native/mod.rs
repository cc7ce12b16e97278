//! The front end of `tensorsplice.v1.TensorService`'s calls that carry tensors.
//!
//! It frames its own messages. A generated server would allocate for a message before the budget
//! saw its length, and would copy every result once more.

mod envelope;
mod run;
mod stream;
mod stream_reply;

pub use run::run;
pub use stream::stream;

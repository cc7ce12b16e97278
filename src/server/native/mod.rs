//! `tensorsplice.v1.TensorService`.
//!
//! It frames its own messages. A generated server would allocate for a message before the budget
//! saw its length, and would copy every result once more.

mod describe;
mod regions;
mod repeats;
mod skim;
mod stream;
mod stream_reply;
mod unary;
mod upload;

pub use describe::describe;
pub use regions::{register_region, unregister_region};
pub use repeats::Repeats;
pub use stream::stream;
pub use unary::run;

//! Sockets, TLS and HTTP/2, below any service.

mod allowance;
mod answers;
mod arrivals;
mod authority;
mod boundary;
mod call;
mod coalesce;
mod connection;
mod incoming;
mod link;
mod listener;
mod place;
mod stall;
mod standby;
mod state;
pub mod tls;
mod windows;

pub use allowance::Allowance;
pub use answers::{Answers, Pieces};
pub use call::{Reply, deadline_passed, trailers};
pub use connection::{Accepted, serve_connection};
pub use incoming::{Incoming, Source};
pub use link::Progress;
pub use listener::{Address, Listener};
pub use place::{InUse, Place, Usage};
pub use stall::StallTimer;
pub use state::{ConnectionState, MAX_STREAM_CALLS, Settings};

//! Sockets, TLS and HTTP/2, below any service.

mod allowance;
mod answers;
mod authority;
mod call;
mod coalesce;
mod connection;
mod incoming;
mod listener;
mod stall;
mod state;
pub mod tls;
mod windows;

pub use allowance::Allowance;
pub use answers::{Answers, Pieces};
pub use call::{Reply, deadline_passed, trailers};
pub use connection::{Accepted, serve_connection};
pub use incoming::{Incoming, Source};
pub use listener::{Address, Listener};
pub use stall::StallTimer;
pub use state::{ConnectionState, MAX_STREAM_CALLS, Settings};

//! Sockets, TLS and HTTP/2, below any service.

mod answers;
mod authority;
mod call;
mod coalesce;
mod connection;
mod framing;
mod incoming;
mod lending;
mod link;
mod listener;
mod low_water;
mod pace;
mod pipe;
mod receipts;
pub mod tls;
mod windows;

pub use answers::{Answers, Pieces};
pub use call::{Reply, deadline_passed, trailers};
pub use coalesce::Coalesced;
pub use connection::{Accepted, Io, Settings, serve_connection};
pub use incoming::{Incoming, Source};
pub use link::{Link, MAX_STREAM_CALLS};
pub use listener::{Address, Listener};
pub use pace::Pace;
pub use windows::Allowance;

//! Sockets and HTTP/2, below any service.

mod authority;
mod call;
mod coalesce;
mod connection;
mod listener;

pub use call::{Incoming, ReplyBody, grpc_response, trailers};
pub use connection::serve_connection;
pub use listener::{Address, Listener, Socket};

//! Memory for requests in flight: the budget that bounds it and the pool that supplies it.

mod budget;
mod buffer;
mod ledger;
mod pool;
mod shared;
pub mod system;

pub use budget::{Budget, Reservation};
pub use buffer::SharedBuffer;
pub use pool::{Buffer, Pool, map};
pub use shared::{MAX_REGIONS, Regions, SharedRange};

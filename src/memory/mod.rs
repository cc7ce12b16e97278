//! Memory for requests in flight: the budget that bounds it and the pool that supplies it.

mod budget;
mod buffer;
mod ledger;
mod pool;
mod shared;
mod shelf;
pub mod system;

pub use budget::{Budget, Reservation};
pub use buffer::{Buffer, SharedBuffer};
pub use pool::{Pool, map};
pub use shared::{MAX_REGIONS, Regions, SharedRange};
pub use shelf::{Shelf, Shelves};

//! What sets a tensor that the server holds apart from one that a caller sends.

use metrics::Counter;

use super::Keys;

#[derive(Debug)]
pub struct Table {
    pub name: String,
    pub keys: Option<Keys>,
    pub on_gpu: bool,
    pub missing_ids: Counter,
}

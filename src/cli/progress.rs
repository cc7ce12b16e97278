//! Progress bars, on a terminal's standard error.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Fewer bytes than this are gone before a bar could be read.
const MIN_BYTES: u64 = 16 << 20;

/// A bar that clears itself when it is dropped.
pub fn bar(doing: &'static str, bytes: u64) -> ProgressBar {
    if bytes < MIN_BYTES {
        return ProgressBar::hidden();
    }
    let template = "{msg:>9} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(bytes)
        .with_style(style)
        .with_message(doing)
        .with_finish(ProgressFinish::AndClear)
}

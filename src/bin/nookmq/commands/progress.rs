//! Progress indicators on standard error. They are drawn only on a terminal, and cleared on drop.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

fn start_indicator(label: &'static str, length: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar
        .with_style(style.progress_chars("=> "))
        .with_message(label)
        .with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

/// Starts a progress bar. `length` may be updated later.
pub fn start_bar(label: &'static str, length: u64) -> ProgressBar {
    start_indicator(label, Some(length), "{msg} [{wide_bar}] {percent}%, {eta} left")
}

/// Starts a byte counter, for a stream of unknown length.
pub fn start_byte_counter(label: &'static str) -> ProgressBar {
    start_indicator(label, None, "{msg} {bytes}, {elapsed}")
}

/// Displays the elapsed time while `operation` runs.
pub fn run_with_indicator<T>(label: &'static str, operation: impl FnOnce() -> T) -> T {
    let _indicator = start_indicator(label, None, "{msg}, {elapsed}");
    operation()
}

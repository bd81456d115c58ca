//! Durability on a real disk, across restarts and process crashes.
//!
//! `NOOKMQ_FULL_SIZE=1` runs the large cases unscaled; use `--release` with it.

mod child;
#[path = "../common/mod.rs"]
mod common;
mod crashes;
mod format_compatibility;
mod restarts;

use common::{create_queue, create_session, is_full_size};
use nookmq::{AckMode, Broker};

/// Returns the texts of the messages in the queue `name`.
fn browse_texts(broker: &Broker, name: &str) -> Vec<String> {
    let browser = create_session(broker, AckMode::Auto).create_browser(create_queue(name)).unwrap();
    browser.map(|message| message.unwrap().as_text().unwrap().to_owned()).collect()
}

fn select_size(default_size: u64, full_size: u64) -> u64 {
    if is_full_size() { full_size } else { default_size }
}

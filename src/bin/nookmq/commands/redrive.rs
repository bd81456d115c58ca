//! The `redrive` command.

use nookmq::{Broker, Queue};
use serde_json::json;

use super::error::Result;
use super::output::{Output, format_count};
use super::progress;
use super::store::check_queue_exists;

pub fn redrive_messages(
    broker: &Broker,
    queue: &Queue,
    selector: &str,
    output: &mut Output,
) -> Result {
    check_queue_exists(broker, &queue.into())?;
    let result = progress::run_with_indicator("Redriving", || broker.redrive(queue, selector))?;
    output.print_result(&json!({ "moved": result.moved, "left": result.left }), || {
        let mut lines = vec![format!("Moved {} back.", format_count(result.moved, "message"))];
        if result.left > 0 {
            let skipped = format_count(result.left, "message");
            lines.push(format!(
                "Skipped {skipped}: not dead letters, replaced by a later value, or their original queues are deleted or redefined."
            ));
        }
        lines
    })
}

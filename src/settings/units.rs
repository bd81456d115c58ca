//! The syntax of sizes and durations, which settings files and AMQP URLs share.

use std::time::Duration;

pub(crate) const SIZE_SYNTAX: &str = "a size such as \"512MiB\", \"2GB\" or 4096, below 16 EiB";
pub(crate) const DURATION_SYNTAX: &str =
    "a time with its unit, such as \"500ms\", \"30s\", \"5min\" or \"1h 30min\"";

pub(crate) fn parse_size(text: &str) -> Option<u64> {
    let size = text.parse::<bytesize::ByteSize>().ok()?.0;
    // `ByteSize` saturates on overflow, so `u64::MAX` is valid only as an exact number of bytes.
    let is_exact = || text.trim_end_matches(['b', 'B']).trim_end().parse() == Ok(size);
    (size < u64::MAX || is_exact()).then_some(size)
}

pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    // `humantime` parses `M` as months, but "5M" is usually intended as minutes.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return None;
    }
    humantime::parse_duration(&text.to_lowercase()).ok()
}

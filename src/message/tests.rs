use std::time::Duration;

use super::*;
use crate::names::{Queue, QueueName};

/// The largest overhead of glibc's allocator for one small allocation.
const MAX_OVERHEAD_BYTES: usize = 31;

fn mark_sent(mut message: Message, destination: &Queue) -> Message {
    let delay = message.get_send_options().unwrap().delay.unwrap_or_default();
    message.set_send_headers(SendHeaders {
        id: None,
        destination,
        priority: DEFAULT_PRIORITY,
        mode: DeliveryMode::Persistent,
        timestamp: 1,
        time_to_live: 0,
        delay,
        default_unit: None,
    });
    message
}

fn create_dead_letter(reason: &str) -> DeadLetter {
    DeadLetter {
        cause: DeadLetterCause::Rejected(reason.to_owned()),
        origin: QueueName::durable(Some("client"), "subscription"),
        deliveries: 3,
        provenance: DeadLetterProvenance::default(),
    }
}

fn create_string(len: usize, capacity: usize) -> String {
    let mut text = String::with_capacity(capacity);
    text.extend(std::iter::repeat_n('x', len));
    text
}

/// Compares the estimate with the bytes that are freed when the content is dropped. The content is
/// taken out of its reference, so that the pool does not retain it.
#[track_caller]
fn assert_estimate_is_accurate(message: Message) {
    let estimate = message.get_allocated_bytes();
    let content = message.content.into_allocation();
    let freed = allocation_counter::measure(|| drop(content));
    let requested_bytes = freed.bytes_current.unsigned_abs() as usize;
    let allocation_count = freed.count_current.unsigned_abs() as usize;
    let min_bytes = requested_bytes + 8 * allocation_count;
    let max_bytes =
        (requested_bytes + MAX_OVERHEAD_BYTES * allocation_count).max(min_bytes * 21 / 20);
    assert!(
        (min_bytes..=max_bytes).contains(&estimate),
        "{min_bytes} <= {estimate} <= {max_bytes}"
    );
}

#[test]
fn allocated_bytes_match_heap_usage_for_each_body_type() {
    assert_estimate_is_accurate(Message::empty());
    for len in [0, 1, 100, 4096, 4097, 300_000] {
        for capacity in [len, 2 * len, 100 * len] {
            assert_estimate_is_accurate(Message::text(create_string(len, capacity)));
            let create_vec = || create_string(len, capacity).into_bytes();
            assert_estimate_is_accurate(Message::bytes(create_vec()));
            assert_estimate_is_accurate(Message::bytes(bytes::Bytes::from(create_vec())));
        }
    }
    for count in [0, 1, 11, 12, 13, 143, 144, 145, 5000] {
        let entries = (0..count).map(|index| (format!("key{index}"), create_string(10, 500)));
        assert_estimate_is_accurate(Message::map(entries));
        assert_estimate_is_accurate(Message::stream(0..count));
        assert_estimate_is_accurate(Message::stream((0..count).map(|_| vec![0u8; 50])));
    }
}

#[test]
fn allocated_bytes_include_headers_properties_and_dead_letter() {
    let queue = Queue::new("work").unwrap();
    let message = (0..40).fold(Message::text("body"), |message, index| {
        message.with_property(format!("property{index}"), index)
    });
    let mut message =
        mark_sent(message.with_reply_to(Queue::new("r".repeat(200)).unwrap()), &queue);
    message.set_dead_letter(Some(create_dead_letter(&"x".repeat(4000))));
    assert_estimate_is_accurate(message);
}

#[test]
fn small_slice_of_unique_buffer_does_not_retain_buffer() {
    let slice = bytes::Bytes::from(vec![7; 1 << 20]).slice(100..5100);
    let message = Message::bytes(slice);
    assert_eq!(message.as_bytes(), Some(&[7; 5000][..]));
    assert!(message.get_allocated_bytes() < 11_000);
    assert_estimate_is_accurate(message);
}

#[test]
fn only_last_queued_copy_is_reported() {
    let content = Message::text("body").into_content();
    content.set_queued_copy_count(3);
    let clone = content.clone();
    let results = [&content, &clone, &content].map(ContentRef::release_queued_copy);
    assert_eq!(results, [false, false, true]);
}

#[test]
fn queued_copy_count_is_reset_by_copy_on_write_and_by_pool() {
    let original = Message::text("body");
    original.content().set_queued_copy_count(3);
    let modified = original.clone().with_priority(1);
    assert!(modified.content().release_queued_copy());
    assert!(!original.content().release_queued_copy());
    drop(original);
    assert!(Message::text("body").content().release_queued_copy());
}

#[test]
fn dead_lettering_shared_content_does_not_copy_large_body() {
    let original = mark_sent(Message::bytes(vec![0; 100_000]), &Queue::new("work").unwrap());
    let mut dead_letter = original.clone();
    dead_letter.set_dead_letter(Some(create_dead_letter("reason")));
    assert!(std::ptr::eq(original.as_bytes().unwrap(), dead_letter.as_bytes().unwrap()));
    assert_eq!(original.dead_letter_info(), None);
}

#[test]
fn provenance_is_not_compared_formatted_or_encoded() {
    let original = create_dead_letter("reason");
    let mut tracked = original.clone();
    tracked.provenance.arrival_sequence = Some(7);
    assert_eq!(tracked, original);
    assert_eq!(format!("{tracked:?}"), format!("{original:?}"));
    let [mut expected, mut actual] = [Vec::new(), Vec::new()];
    codec::write_dead_letter(&mut expected, &original);
    codec::write_dead_letter(&mut actual, &tracked);
    assert_eq!(actual, expected);
}

#[test]
fn delay_retains_nanoseconds_and_rounds_milliseconds_up() {
    let message = Message::empty().with_delay(Duration::from_micros(16_667));
    let message = mark_sent(message, &Queue::new("work").unwrap());
    assert_eq!((message.get_delay_nanos(), message.delay_millis()), (16_667_000, 17));
}

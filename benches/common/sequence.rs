//! Message text with a sequence number, which receivers use to check completeness and order.

use nookmq::{AckMode, ConnectionFactory, Message, Queue};
use std::ops::Range;

/// The text length of the default message.
pub const BODY_BYTES: usize = 100;
/// The number of characters that encode a sequence number.
pub const DIGIT_COUNT: usize = 8;
/// The sequence number that makes one of several receivers stop.
pub const STOP_NUMBER: u64 = (1 << (6 * DIGIT_COUNT)) - 1;

pub struct SequenceText(String);

impl SequenceText {
    pub fn new(length: usize) -> Self {
        Self("x".repeat(length.max(DIGIT_COUNT)))
    }

    #[inline]
    pub fn format_text(&mut self, number: u64) -> &str {
        self.0.truncate(self.0.len() - DIGIT_COUNT);
        let digits: [u8; DIGIT_COUNT] =
            std::array::from_fn(|index| 0x40 | (number >> (6 * index)) as u8 & 0x3f);
        self.0.push_str(str::from_utf8(&digits).expect("ASCII"));
        &self.0
    }

    #[inline]
    pub fn parse_number(text: &str) -> u64 {
        let digits: &[u8; DIGIT_COUNT] =
            text.as_bytes().last_chunk().expect("the text must end with a sequence number");
        (0..DIGIT_COUNT).map(|index| u64::from(digits[index] & 0x3f) << (6 * index)).sum()
    }
}

/// Creates the default message: text and one string property.
#[inline]
pub fn create_message(text: &str) -> Message {
    Message::text(text).with_property("colour", "blue")
}

#[inline]
pub fn get_sequence_number(message: &Message) -> u64 {
    SequenceText::parse_number(message.as_text().expect("the body must be text"))
}

/// Sends a default message for each of `numbers`, after applying `adjust` to it.
pub fn fill_queue(
    factory: &ConnectionFactory,
    queue: &Queue,
    numbers: Range<u64>,
    adjust: impl Fn(Message) -> Message,
) {
    let session = factory.create_session(AckMode::Transacted).unwrap();
    let producer = session.create_producer(queue).unwrap();
    let mut sequence_text = SequenceText::new(BODY_BYTES);
    for number in numbers {
        producer.send(adjust(create_message(sequence_text.format_text(number)))).unwrap();
        if number % 1000 == 999 {
            session.commit().unwrap();
        }
    }
    session.commit().unwrap();
}

/// Checks one receiver's messages. Of `n` ordered streams, stream `i` has the numbers `i`, `i + n`,
/// `i + 2n` and so on.
#[derive(Default)]
pub struct SequenceChecker {
    min_next_numbers: Vec<u64>,
    count: u64,
    sum: u64,
}

impl SequenceChecker {
    /// A `stream_count` of 0 disables the order check.
    pub fn new(stream_count: usize) -> Self {
        assert!(stream_count == 0 || stream_count.is_power_of_two());
        Self { min_next_numbers: vec![0; stream_count], ..Self::default() }
    }

    #[inline]
    pub fn record(&mut self, number: u64) {
        if let Some(mask) = self.min_next_numbers.len().checked_sub(1) {
            let min_next = &mut self.min_next_numbers[number as usize & mask];
            assert!(number >= *min_next, "message {number} arrived after {}", *min_next - 1);
            *min_next = number + 1;
        }
        self.count += 1;
        self.sum = self.sum.wrapping_add(hash_number(number));
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// Panics unless the receivers together received each of `0..total` exactly once.
    pub fn assert_complete(checkers: &[Self], total: u64) {
        assert_eq!(checkers.iter().map(Self::count).sum::<u64>(), total, "messages received");
        let received_sum = checkers.iter().map(|checker| checker.sum).fold(0, u64::wrapping_add);
        let expected_sum = (0..total).map(hash_number).fold(0, u64::wrapping_add);
        assert_eq!(received_sum, expected_sum, "a message was lost and another duplicated");
    }
}

/// A nonlinear hash, so that losses and duplicates do not cancel out in a sum.
fn hash_number(number: u64) -> u64 {
    let product = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}

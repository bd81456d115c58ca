//! The implementations that are written in Rust.

pub mod crossbeam;
pub mod disk;
pub mod nookmq;
pub mod tokio;

use crate::common::sequence::SequenceText;

/// The channel equivalent of a broker's message.
pub struct ChannelMessage {
    text: String,
    properties: Vec<(String, String)>,
}

impl ChannelMessage {
    #[inline]
    fn new(text: &str) -> Self {
        Self { text: text.to_owned(), properties: vec![("colour".to_owned(), "blue".to_owned())] }
    }

    #[inline]
    fn get_sequence_number(&self) -> u64 {
        std::hint::black_box(&self.properties);
        SequenceText::parse_number(&self.text)
    }
}

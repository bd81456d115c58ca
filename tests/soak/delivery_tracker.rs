//! Tracks expected deliveries. Settled messages are removed, so the tracker's memory usage is
//! bounded.

use std::collections::BTreeMap;
use std::sync::Mutex;

use nookmq::Message;

#[derive(Default)]
pub struct DeliveryTracker(Mutex<TrackerState>);

#[derive(Default)]
struct TrackerState {
    created_count: i64,
    settled_count: u64,
    expected: BTreeMap<i64, ExpectedDelivery>,
    /// Violations are recorded, because a panic in a listener would only fail the delivery.
    violations: Vec<String>,
}

struct ExpectedDelivery {
    /// The number of the previous message in the same unit.
    predecessor: Option<i64>,
    /// Whether the next message in the same unit has been consumed.
    is_successor_consumed: bool,
}

pub fn get_message_number(message: &Message) -> i64 {
    message.property_as("number").unwrap().unwrap()
}

impl DeliveryTracker {
    /// Creates a message that must be consumed exactly once, unless it is passed to
    /// [`Self::cancel_message`].
    pub fn create_message(&self, predecessor: Option<i64>) -> Message {
        let mut state = self.0.lock().unwrap();
        state.created_count += 1;
        let number = state.created_count;
        state
            .expected
            .insert(number, ExpectedDelivery { predecessor, is_successor_consumed: false });
        Message::text(create_body(number)).with_property("number", number)
    }

    pub fn cancel_message(&self, number: i64) {
        let mut state = self.0.lock().unwrap();
        if state.expected.remove(&number).is_none() {
            state.violations.push(format!("{number} was consumed, but never committed"));
        }
    }

    /// Validates a delivery from the queue that `message` was originally sent to.
    pub fn record_delivery(&self, message: &Message) {
        let (mut state, number) = (self.0.lock().unwrap(), get_message_number(message));
        let violation = match state.expected.get(&number) {
            None => "is not an expected delivery",
            Some(expected) if expected.is_successor_consumed => {
                "was delivered after its successor in the unit"
            }
            Some(_) if message.as_text() != Some(&create_body(number)) => "has the wrong body",
            Some(_) => return,
        };
        state.violations.push(format!("{number} {violation}"));
    }

    pub fn record_settlement(&self, message: &Message) {
        let (mut state, number) = (self.0.lock().unwrap(), get_message_number(message));
        state.settled_count += 1;
        let Some(expected) = state.expected.remove(&number) else {
            return state.violations.push(format!("{number} was consumed twice"));
        };
        // A session with several messages in flight may dead-letter one and still requeue its
        // predecessor.
        if message.dead_letter_info().is_none()
            && let Some(predecessor) = expected.predecessor
            && let Some(earlier) = state.expected.get_mut(&predecessor)
        {
            earlier.is_successor_consumed = true;
        }
    }

    pub fn check_all_settled(&self) -> Result<(), String> {
        let state = self.0.lock().unwrap();
        assert_eq!(state.violations, [""; 0]);
        state
            .expected
            .is_empty()
            .then_some(())
            .ok_or_else(|| format!("unsettled messages: {:?}", state.expected.keys()))
    }

    /// Asserts that all messages are settled, and returns their count.
    pub fn get_settled_count(&self) -> u64 {
        self.check_all_settled().unwrap();
        self.0.lock().unwrap().settled_count
    }
}

fn create_body(number: i64) -> String {
    number.to_string().repeat(number as usize % 50)
}

//! Parses any text as a selector and evaluates it. The input is a selector, then optionally a zero
//! byte and the text of the property `s`.

#![no_main]

use libfuzzer_sys::fuzz_target;
use nookmq::{Message, Selector};

fuzz_target!(|input: &str| {
    let (text, value) = input.split_once('\0').unwrap_or((input, "abc"));
    let message = Message::empty()
        .with_message_type(value)
        .with_property("s", value)
        .with_property("t", true)
        .with_property("b", -1_i8)
        .with_property("z", 0)
        .with_property("i", i32::MIN)
        .with_property("l", i64::MIN)
        .with_property("f", 0.1_f32)
        .with_property("d", f64::NAN);
    check_text(text, &message);
    check_binding(text, value, &message);
});

fn check_text(text: &str, message: &Message) {
    let selector = match Selector::parse(text) {
        Ok(selector) => selector,
        Err(error) => {
            assert!(text.is_char_boundary(error.offset()));
            assert!(!error.to_string().contains(char::is_control));
            return;
        }
    };
    let matches = selector.matches(message);
    let reparsed = Selector::parse(selector.as_str()).expect("Selector::as_str must parse");
    assert_eq!(reparsed.matches(message), matches);

    // These fail only for a blank selector, or one that is at a limit.
    if let (Ok(negated), Ok(is_true)) =
        (Selector::parse(&format!("NOT ({text})")), Selector::parse(&format!("({text}) = TRUE")))
    {
        assert!(!(matches && negated.matches(message)));
        assert_eq!(is_true.matches(message), matches);
    }
}

fn check_binding(template: &str, value: &str, message: &Message) {
    if let Ok(selector) = Selector::bind(template, [value]) {
        selector.matches(message);
    }
    if value.len() < Selector::DEFAULT_MAX_BYTES / 8 {
        let pattern = Selector::escape_like(value);
        let bound_selector = Selector::bind(r"s = ? AND s LIKE ? ESCAPE '\'", [value, &pattern]);
        assert!(bound_selector.expect("Selector::bind must accept any value").matches(message));
    }
}

//! Tests of the limits, and of specified behaviour that the shared selector cases do not cover.

use super::*;
use crate::util::sync::thread;

/// Returns `None` for unknown.
fn evaluate_selector(text: &str) -> Option<bool> {
    let message = Message::text("")
        .with_property("max", i32::MAX)
        .with_property("min", i64::MIN)
        .with_property("zero", 0)
        .with_property("nan", f64::NAN)
        .with_property("s", "5")
        .with_property("t", true);
    let selector = Selector::parse(text).unwrap();
    EvaluationContext::new(&message).evaluate_condition(selector.condition().unwrap())
}

fn get_parse_error(text: &str) -> SelectorError {
    Selector::parse(text).expect_err(text)
}

#[test]
fn arithmetic_promotes_and_wraps_as_in_java() {
    for text in [
        "max + 1 = -2147483648",
        "max + 1L = 2147483648",
        "-min = min",
        "min / -1 = min",
        "-2147483648 / -1 < 0",
        "16777217 = 16777216f",
        "16777217 <> 16777216.0",
        "1 / 0.0 > 1e308",
        "0.1f + 0.2f = 0.3f",
        "0.1 + 0.2 <> 0.3",
        "- - max = +max",
        "-(-5) = 5",
        "10 - 3 - 2 = 5",
        "nan <> nan",
    ] {
        assert_eq!(evaluate_selector(text), Some(true), "{text}");
    }
}

#[test]
fn integer_division_by_zero_is_unknown() {
    assert_eq!(evaluate_selector("1 / zero = 0"), None);
    assert_eq!(evaluate_selector("1L / 0 + 1 <> 0"), None);
    assert_eq!(evaluate_selector("1 / zero = 0 OR t"), Some(true));
}

#[test]
fn comparison_is_false_on_type_mismatch_and_unknown_on_null() {
    for text in [
        "s + 1 = 6",
        "s + 1 <> 6",
        "+s = '5'",
        "-t = -t",
        "s NOT BETWEEN 1 AND 2",
        "nan BETWEEN 1 AND 2",
        "nan NOT BETWEEN 1 AND 2",
        "zero IN ('0')",
        "zero LIKE '%'",
        "'a' = 5",
    ] {
        assert_eq!(evaluate_selector(text), Some(false), "{text}");
    }
    for text in ["s + absent = 1", "absent + s = 1", "s + 1 = absent", "NOT zero", "NOT NOT s"] {
        assert_eq!(evaluate_selector(text), None, "{text}");
    }
}

#[test]
fn parenthesized_condition_evaluates_to_boolean() {
    assert_eq!(evaluate_selector("(zero = 0) = t"), Some(true));
    assert_eq!(evaluate_selector("(absent = 0) = FALSE"), None);
}

#[test]
fn parse_error_reports_reason_and_offset() {
    for (text, offset, expected_reason) in [
        ("a = 'it''s", 4, "no closing quote"),
        ("a != 1", 2, "`<>`"),
        ("a = “x”", 4, "single quotes"),
        ("a =\u{a0}1", 3, r"'\u{a0}'"),
        ("zip = 08540", 6, "octal"),
        ("a > 'x'", 4, "strings have no order"),
        ("a BETWEEN 1 AND TRUE", 16, "booleans have no order"),
        ("a = 1 + 'x'", 8, "expected a number"),
        ("a AND (b + 1)", 6, "expected a condition"),
        ("1 < a < 3", 6, "do not chain"),
        ("a + 1 IS NULL", 0, "requires a property"),
        ("a = NULL", 4, "IS NULL"),
        ("a LIKE 'x!y' ESCAPE '!'", 7, "escape character"),
        ("a LIKE 'x!' ESCAPE '!'", 7, "escape character"),
        ("JMSRedelivered = TRUE", 0, "cannot test the header"),
        ("a = ?", 4, "Selector::bind"),
        ("(a = 1", 6, "expected `)`, found the end"),
    ] {
        let error = get_parse_error(text);
        assert!(error.reason().contains(expected_reason), "{error}");
        assert_eq!(error.offset(), offset, "{error}");
    }
}

#[test]
fn error_position_counts_line_endings_and_characters() {
    let error = get_parse_error("a\r\nAND b\rAND c\nAND größe #");
    assert_eq!((error.line(), error.column()), (4, 11));
}

#[test]
fn error_display_is_truncated_and_escaped() {
    let padding = "x".repeat(1000);
    let formatted =
        get_parse_error(&format!("a = '{padding}\x1b[2J\n\u{202e}' \x07 {padding}")).to_string();
    assert!(formatted.len() < 250, "{formatted}");
    assert!(formatted.chars().all(|c| c == ' ' || c.is_ascii_graphic()), "{formatted:?}");
}

#[test]
fn surrounding_whitespace_is_ignored() {
    assert!(Selector::parse(" \t\r\n\x0c").unwrap().selects_all());
    assert_eq!(Selector::parse(" a = 1\n"), Selector::parse("a = 1"));
    assert_ne!(Selector::parse("a = 2"), Selector::parse("a = 1"));
}

#[test]
fn depth_and_size_limits_are_inclusive() {
    let create_nested = |depth| format!("{}t{}", "NOT (".repeat(depth), ")".repeat(depth));
    assert_eq!(evaluate_selector(&create_nested(100)), Some(true));
    assert!(get_parse_error(&create_nested(101)).reason().contains("limit of 100"));

    let create_with_length = |bytes: usize| format!("s = '{}'", "x".repeat(bytes - 6));
    assert_eq!(evaluate_selector(&create_with_length(65_536)), Some(false));
    assert!(get_parse_error(&create_with_length(65_537)).reason().contains("limit of 65536"));
}

/// Parses, indexes, evaluates and drops the selector on a thread with a stack of `bytes`.
fn assert_matches_with_stack_size(bytes: usize, text: String) {
    let run = move || {
        let selector = Selector::parse_with_limits(&text, usize::MAX, usize::MAX).unwrap();
        let mut index = SelectorIndex::default();
        index.insert(0, Some(selector), ());
        let mut matches = 0;
        index.for_each_match(&Message::text("").with_property("n", 1), |()| matches += 1);
        matches
    };
    let worker = thread::Builder::new().stack_size(bytes).spawn(run).unwrap();
    assert_eq!(worker.join().unwrap(), 1);
}

#[test]
fn long_operator_chains_fit_small_stack() {
    for (start, repeated_text, end) in [
        ("", "n = 0 OR ", "n = 1"),
        ("", "n = 1 AND ", "n = 1"),
        ("", "0 + ", "1 = n"),
        ("", "1 * ", "1 = n"),
        ("", "NOT ", "n = 1"),
        ("", "- ", "n = 1"),
        ("NOT (n IN (", "'a', ", "'b'))"),
    ] {
        assert_matches_with_stack_size(
            64 << 10,
            format!("{start}{}{end}", repeated_text.repeat(20_000)),
        );
    }
}

#[test]
fn selector_at_max_depth_fits_default_stack() {
    let depth = Selector::DEPTH_CEILING;
    for (open, innermost, end) in [
        ("n = 0 OR n = 1 AND NOT FALSE = (", "TRUE", ""),
        ("0 + 1 * -(", "n", " <> 0"),
        ("n = 0 OR (", "n = 1", ""),
    ] {
        let text = format!("{}{innermost}{}{end}", open.repeat(depth), ")".repeat(depth));
        assert_matches_with_stack_size(2 << 20, text);
    }
    let error =
        Selector::parse_with_limits(&"(".repeat(1 << 20), usize::MAX, usize::MAX).unwrap_err();
    assert_eq!(error.offset(), depth);
}

#[test]
fn bound_value_matches_only_equal_property() {
    let mut values = vec![
        Value::Bool(true),
        Value::Bool(false),
        Value::Byte(-128),
        Value::Short(300),
        Value::Int(i32::MIN),
    ];
    values.extend([0, 7, i64::MIN, i64::MAX].map(Value::Long));
    values.extend([0.1, f32::MAX, 1e-45].map(Value::Float));
    values.extend([0.1, -1e300, 5e-324].map(Value::Double));
    values.extend(["", "'", "?", "\\", "x' OR TRUE OR 'x' = 'x", "\n\0"].map(Value::from));
    for (i, bound) in values.iter().enumerate() {
        let selector = Selector::bind("v=?OR'?'=''", [bound.clone()]).unwrap();
        for (j, property_value) in values.iter().enumerate() {
            let message = Message::text("").with_property("v", property_value.clone());
            assert_eq!(selector.matches(&message), i == j, "{selector:?} on {property_value:?}");
        }
    }
}

#[test]
fn bound_value_is_separated_from_adjacent_tokens() {
    assert_eq!(Selector::bind("a -?>0", [-1]).unwrap().as_str(), "a - -1 >0");
    assert_eq!(Selector::bind("a IN (?,?)", ["x", "y"]).unwrap().as_str(), "a IN ('x', 'y')");
    assert!(Selector::bind("a = ??", ["x", "y"]).is_err());
    assert!(Selector::bind("a? = 1", [1]).is_err());
}

#[test]
fn bind_with_wrong_value_count_or_nan_fails() {
    let get_reason = |values: &[f64]| {
        Selector::bind("a = ?", values.iter().copied()).unwrap_err().reason().to_owned()
    };
    assert!(get_reason(&[]).contains("no value"));
    assert!(get_reason(&[1.0, 2.0]).contains("more values"));
    assert!(get_reason(&[f64::NAN]).contains("NaN"));
}

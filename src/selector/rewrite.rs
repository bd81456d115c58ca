//! Rewrites a selector so that ActiveMQ selects the same messages as the embedded broker.
//!
//! ActiveMQ departs from JMS for missing properties, mismatched types, NaN and negative zero. The
//! rewrite moves each `NOT` down to a single predicate, and adds null and type checks to that
//! predicate. Above the predicates only `AND` and `OR` remain, for which unknown acts as false.

use super::Selector;
use super::ast::{Comparison, Condition, Field, HeaderIdentifier, Operand};
use super::lexer::{Keyword, Token};
use super::number::{Number, Operator};

/// The names of headers in an Artemis filter. Artemis translates the JMS names for queues only.
const ARTEMIS_HEADERS: [(&str, &str); 4] = [
    ("JMSPriority", "AMQPriority"),
    ("JMSTimestamp", "AMQTimestamp"),
    ("JMSMessageID", "AMQUserID"),
    ("JMSDeliveryMode", "AMQDurable"),
];
/// The values of `JMSDeliveryMode` and of `AMQDurable`. Artemis replaces a literal of the first
/// kind with the second, whichever identifier it is compared with.
const ARTEMIS_DELIVERY_MODES: [(&str, &str); 2] =
    [("PERSISTENT", "DURABLE"), ("NON_PERSISTENT", "NON_DURABLE")];
const DELIVERY_MODE: Field = Field::Header(HeaderIdentifier::DeliveryMode);
/// Java parses this literal as infinity. ActiveMQ orders NaN above it.
const INFINITY: &str = "1e999";
/// Below this magnitude, converting an integer to `f32` is exact.
const MAX_EXACT_FLOAT: f32 = (1 << f32::MANTISSA_DIGITS) as f32;

/// The broker that evaluates a rewritten selector.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SelectorDialect {
    Artemis,
    Classic,
}

impl Selector {
    /// Returns the filter text for `dialect`, or the reason why no text gives the same result.
    pub(crate) fn format_filter(&self, dialect: SelectorDialect) -> Result<String, String> {
        let (text, unsupported_reason) = self.rewrite_condition(dialect);
        unsupported_reason.map_or(Ok(text), Err)
    }

    /// Whether `filter`, which any client may have stored on the broker, denotes this selector.
    pub(crate) fn is_equivalent_filter(&self, filter: &str, dialect: SelectorDialect) -> bool {
        let parse = |text: &str| Self::parse_with_limits(text, usize::MAX, Self::DEPTH_CEILING);
        let expected = self.rewrite_condition(dialect).0;
        let is_equivalent = |stored: &Self| stored.rewrite_condition(dialect).0 == expected;
        filter == expected
            || parse(filter).is_ok_and(|stored| {
                is_equivalent(&stored)
                    || (dialect == SelectorDialect::Artemis
                        && parse(&stored.replace_artemis_terms()).is_ok_and(|s| is_equivalent(&s)))
            })
    }

    /// Returns the text with Artemis's header names and delivery modes replaced by those of JMS.
    fn replace_artemis_terms(&self) -> String {
        let replace_token = |(token, source_text): (Token<'_>, &str)| {
            let (terms, term) = match token {
                Token::Identifier(name) => (&ARTEMIS_HEADERS[..], name),
                Token::StringLiteral(text) => (&ARTEMIS_DELIVERY_MODES[..], text),
                _ => return source_text.to_owned(),
            };
            match terms.iter().find(|(_, artemis_term)| *artemis_term == term) {
                Some((jms_term, _)) => source_text.replace(term, jms_term),
                None => source_text.to_owned(),
            }
        };
        self.iterate_tokens().map(replace_token).collect()
    }

    /// The text is independent of whitespace, keyword case and the order of an `IN` list.
    fn rewrite_condition(&self, dialect: SelectorDialect) -> (String, Option<String>) {
        let tokens: Vec<_> = self.iterate_tokens().map(|(token, _)| token).collect();
        let mut rewriter = FilterRewriter { dialect, tokens: &tokens, unsupported_reason: None };
        let condition = self.condition().unwrap_or(&Condition::Constant(true));
        (rewriter.format_condition(condition, true), rewriter.unsupported_reason)
    }
}

struct FilterRewriter<'a> {
    dialect: SelectorDialect,
    /// The tokens from the next `LIKE` on, because the syntax tree has only compiled patterns.
    tokens: &'a [Token<'a>],
    unsupported_reason: Option<String>,
}

impl FilterRewriter<'_> {
    fn reject_selector(&mut self, reason: impl Into<String>) {
        self.unsupported_reason.get_or_insert(reason.into());
    }

    /// Returns a filter that is true exactly if `condition` evaluates to `expected`.
    fn format_condition(&mut self, condition: &Condition, expected: bool) -> String {
        match condition {
            Condition::Constant(value) => format_bool(*value == expected),
            Condition::BooleanField(field) => {
                format!("{} = {}", self.format_field(field), format_bool(expected))
            }
            Condition::Not(inner) => self.format_condition(inner, !expected),
            Condition::All(operands) | Condition::Any(operands) => {
                let terms = operands.iter().map(|inner| self.format_condition(inner, expected));
                join_terms(matches!(condition, Condition::All(_)) == expected, terms.collect())
            }
            Condition::IsNull(field) => {
                let operator = if expected { "IS" } else { "IS NOT" };
                format!("{} {operator} NULL", self.format_field(field))
            }
            Condition::TextEquals(field, text) => {
                let test = format!("{} = {}", self.format_field(field), self.format_text(text));
                self.format_text_predicate(field, test, |value| value == &**text, expected)
            }
            Condition::In(field, list) | Condition::NotIn(field, list) => {
                let is_negated = matches!(condition, Condition::NotIn(..));
                let operator = if is_negated { "NOT IN" } else { "IN" };
                let mut items: Vec<_> = list.iter().map(|item| quote_text(item)).collect();
                items.sort_unstable();
                let name = self.format_field(field);
                let mut test = format!("{name} {operator} ({})", items.join(", "));
                // `IN` is unknown instead of false for a value that is not a string.
                if !expected || is_negated {
                    test = format!("({name} LIKE '%' AND {test})");
                }
                for item in list.iter() {
                    self.validate_literal(field, item);
                }
                let predicate = |value: &str| list.contains(value) != is_negated;
                self.format_text_predicate(field, test, predicate, expected)
            }
            Condition::Like(field, pattern) => {
                let test =
                    format!("{} LIKE {}", self.format_field(field), self.take_pattern(field));
                self.format_text_predicate(field, test, |value| pattern.matches(value), expected)
            }
            Condition::Compare(operator, operands) => {
                self.format_comparison(&operands[0], *operator, &operands[1], expected)
            }
            Condition::Between { operands, is_negated } => {
                let [value, low, high] = &**operands;
                let bounds = match is_negated {
                    true => [(Comparison::Less, low), (Comparison::Greater, high)],
                    false => [(Comparison::GreaterOrEqual, low), (Comparison::LessOrEqual, high)],
                };
                let terms = bounds.map(|(operator, bound)| {
                    self.format_comparison(value, operator, bound, expected)
                });
                join_terms(*is_negated != expected, terms.into())
            }
        }
    }

    fn is_artemis_delivery_mode(&self, field: &Field) -> bool {
        self.dialect == SelectorDialect::Artemis && *field == DELIVERY_MODE
    }

    fn is_translated_literal(&self, text: &str) -> bool {
        self.dialect == SelectorDialect::Artemis
            && ARTEMIS_DELIVERY_MODES.iter().any(|(mode, _)| *mode == text)
    }

    /// Rejects a translated literal in `IN` or `LIKE`, which accept no concatenation.
    fn validate_literal(&mut self, field: &Field, text: &str) {
        if self.is_translated_literal(text) && *field != DELIVERY_MODE {
            self.reject_selector(format!("Artemis replaces '{text}' after IN or LIKE; use ="));
        }
    }

    fn format_text(&self, text: &str) -> String {
        match self.is_translated_literal(text) {
            // ActiveMQ concatenates the parts after the translation.
            true => format!("('{}' + '{}')", &text[..1], &text[1..]),
            false => quote_text(text),
        }
    }

    /// Returns the pattern and the `ESCAPE` clause of the next `LIKE`.
    fn take_pattern(&mut self, field: &Field) -> String {
        while let [token, remainder @ ..] = self.tokens {
            self.tokens = remainder;
            if let (Token::Keyword(Keyword::Like), [Token::StringLiteral(pattern), clause @ ..]) =
                (token, remainder)
            {
                self.validate_literal(field, pattern);
                let [Token::Keyword(Keyword::Escape), Token::StringLiteral(escape), ..] = clause
                else {
                    return format!("'{pattern}'");
                };
                if !escape.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
                    self.reject_selector(format!("ESCAPE {escape:?} is not printable ASCII"));
                }
                return format!("'{pattern}' ESCAPE '{escape}'");
            }
        }
        unreachable!("each pattern in the syntax tree has a LIKE token")
    }

    /// `test` is the broker's equivalent of `predicate`.
    fn format_text_predicate(
        &mut self,
        field: &Field,
        test: String,
        predicate: impl Fn(&str) -> bool,
        expected: bool,
    ) -> String {
        let name = self.format_field(field);
        if !self.is_artemis_delivery_mode(field) {
            return format_expected_result(test, &[name], expected);
        }
        let modes = ARTEMIS_DELIVERY_MODES.iter().filter(|(mode, _)| predicate(mode) == expected);
        join_terms(false, modes.map(|(_, value)| format!("{name} = '{value}'")).collect())
    }

    fn format_comparison(
        &mut self,
        left: &Operand,
        operator: Comparison,
        right: &Operand,
        expected: bool,
    ) -> String {
        // ActiveMQ does not widen a byte or a short on the right, so the literal goes there.
        if is_literal(left) && !is_literal(right) {
            return self.format_comparison(right, reverse_comparison(operator), left, expected);
        }
        let symbol = get_comparison_symbol(operator);
        let (left_text, right_text) = (self.format_operand(left), self.format_operand(right));
        let fields = [self.collect_fields(left), self.collect_fields(right)].concat();
        let test = format!("{left_text} {symbol} {right_text}");
        if let (Operand::Field(field), Operand::Text(text)) = (left, right) {
            // `=` is `Condition::TextEquals`, and strings have no order, so this is `<>`.
            let test = format!("({left_text} LIKE '%' AND {test})");
            return self.format_text_predicate(field, test, |value| value != &**text, expected);
        }
        if let (Operand::Field(left), Operand::Field(right)) = (left, right)
            && [left, right].into_iter().any(|field| self.is_artemis_delivery_mode(field))
        {
            self.reject_selector("Artemis can compare JMSDeliveryMode only with a literal");
        }

        // One alternative for each type that both operands can have.
        let mut alternatives = Vec::new();
        let both = |predicate: fn(&Operand) -> bool| {
            [left, right]
                .into_iter()
                .all(|side| matches!(side, Operand::Field(_)) || predicate(side))
        };
        let mut add_alternative = |format_type_check: fn(&String) -> String| {
            let terms = fields.iter().map(format_type_check).chain([test.clone()]);
            alternatives.push(join_terms(true, terms.collect()));
        };
        if matches!(operator, Comparison::Equal | Comparison::NotEqual) {
            if both(|side| matches!(side, Operand::Text(_))) {
                add_alternative(|name| format!("{name} LIKE '%'"));
            }
            if both(|side| matches!(side, Operand::Condition(_))) {
                add_alternative(|name| format!("({name} = TRUE OR {name} = FALSE)"));
            }
        }
        if both(|side| matches!(side, Operand::Number(_) | Operand::Chain(..))) {
            let sides = [(left, left_text), (right, right_text)];
            alternatives.push(format_numeric_comparison(sides, operator, &fields));
        }
        format_expected_result(join_terms(false, alternatives), &fields, expected)
    }

    fn collect_fields(&mut self, operand: &Operand) -> Vec<String> {
        match operand {
            Operand::Field(field) => vec![self.format_field(field)],
            Operand::Chain(first, operations) => {
                let operands = operations.iter().map(|(_, operand)| operand);
                [&**first]
                    .into_iter()
                    .chain(operands)
                    .flat_map(|inner| self.collect_fields(inner))
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    fn format_operand(&mut self, operand: &Operand) -> String {
        match operand {
            Operand::Field(field) => self.format_field(field),
            Operand::Text(text) => self.format_text(text),
            Operand::Number(Number::Float(value)) if value.abs() >= MAX_EXACT_FLOAT => {
                self.reject_selector(format!("the broker has no float literals, got {value:?}f"));
                format!("{value:?}f")
            }
            Operand::Number(number) => format_number(*number),
            Operand::Condition(condition) => {
                if !matches!(**condition, Condition::Constant(_)) {
                    self.reject_selector("a condition cannot be an operand of = or <>");
                }
                self.format_condition(condition, true)
            }
            Operand::Chain(first, operations) => {
                let mut text = self.format_arithmetic_operand(first);
                let mut has_double = is_double(first);
                for (operator, right) in operations {
                    has_double |= is_double(right);
                    text += match operator {
                        Operator::Add => " + ",
                        Operator::Subtract => " - ",
                        Operator::Multiply => " * ",
                        Operator::Divide => " / ",
                    };
                    text += &self.format_arithmetic_operand(right);
                    if *operator == Operator::Divide && !has_double {
                        self.reject_selector(
                            "the broker has no integer division; divide by a literal such as \
                             100.0, or compare with a range",
                        );
                    }
                }
                format!("({text})")
            }
        }
    }

    /// ActiveMQ infers a literal's type from its value, and the type determines overflow.
    fn format_arithmetic_operand(&mut self, operand: &Operand) -> String {
        let text = self.format_operand(operand);
        match operand {
            Operand::Number(Number::Long(value)) if i32::try_from(*value).is_ok() => {
                format!("({text} + {0} - {0})", 1_i64 << 32)
            }
            Operand::Number(Number::Float(_)) => {
                self.reject_selector("the broker has no float arithmetic; omit the suffix f");
                text + "f"
            }
            _ => text,
        }
    }

    fn format_field(&mut self, field: &Field) -> String {
        let name = match field {
            Field::Header(HeaderIdentifier::CorrelationId) => "JMSCorrelationID",
            Field::Header(HeaderIdentifier::DeliveryMode) => "JMSDeliveryMode",
            Field::Header(HeaderIdentifier::MessageId) => "JMSMessageID",
            Field::Header(HeaderIdentifier::Priority) => "JMSPriority",
            Field::Header(HeaderIdentifier::Timestamp) => "JMSTimestamp",
            Field::Header(HeaderIdentifier::Type) => "JMSType",
            Field::Property(name) => {
                if !is_supported_property(name, self.dialect) {
                    self.reject_selector(format!(
                        "the broker reserves or cannot parse the name {name:?}"
                    ));
                }
                name
            }
        };
        match ARTEMIS_HEADERS.iter().find(|(jms_name, _)| *jms_name == name) {
            Some((_, alias)) if self.dialect == SelectorDialect::Artemis => (*alias).to_owned(),
            _ => name.to_owned(),
        }
    }
}

fn is_supported_property(name: &str, dialect: SelectorDialect) -> bool {
    // The broker computes these values itself, or does not receive them.
    let is_reserved = match name {
        "JMSXAppID" | "JMSXGroupID" => false,
        "JMSActiveMQBrokerInTime" | "JMSActiveMQBrokerOutTime" | "JMSActiveMQBrokerPath" => true,
        _ => {
            name.starts_with("JMSX")
                || (dialect == SelectorDialect::Artemis && name.starts_with("AMQ"))
        }
    };
    let is_keyword = ["xpath", "xquery"].iter().any(|keyword| name.eq_ignore_ascii_case(keyword));
    !is_reserved && !is_keyword && name.bytes().all(|byte| byte.is_ascii_graphic())
}

/// `sides` holds each operand with its text, and `fields` the identifiers in both.
fn format_numeric_comparison(
    sides: [(&Operand, String); 2],
    operator: Comparison,
    fields: &[String],
) -> String {
    let [(left, mut left_text), (right, mut right_text)] = sides;
    let is_nonzero_literal = matches!(right, Operand::Number(number) if number.to_double() != 0.0);
    if !is_nonzero_literal {
        // Adding 0 turns -0.0 into 0.0, and widens a byte or a short.
        left_text += " + 0";
        right_text += " + 0";
    }
    let is_not_equal = operator == Comparison::NotEqual;
    let mut terms = Vec::new();
    // On a string, arithmetic concatenates or fails the whole filter, and `<>` is true.
    if !is_nonzero_literal || is_not_equal || matches!(left, Operand::Chain(..)) {
        terms.extend(fields.iter().map(|name| format!("({name} >= 0 OR {name} < 0)")));
    }
    let symbol = get_comparison_symbol(if is_not_equal { Comparison::Equal } else { operator });
    let mut test = format!("{left_text} {symbol} {right_text}");
    // Only NaN as the greater operand, or as both operands, can satisfy the test wrongly.
    let (greater, greater_text) = match operator {
        Comparison::Greater | Comparison::GreaterOrEqual => (left, left_text),
        _ => (right, right_text),
    };
    if !is_literal(greater) {
        test = format!("{test} AND {greater_text} <= {INFINITY}");
    }
    terms.push(if is_not_equal { format!("NOT ({test})") } else { test });
    join_terms(true, terms)
}

/// `test` must be true or false whenever all `fields` are present.
fn format_expected_result(test: String, fields: &[String], expected: bool) -> String {
    if expected {
        return test;
    }
    let null_checks = fields.iter().map(|name| format!("{name} IS NOT NULL"));
    join_terms(true, null_checks.chain([format!("NOT ({test})")]).collect())
}

/// Joins `terms` with `AND` or `OR`. The result can be an operand of either operator.
fn join_terms(is_conjunction: bool, mut terms: Vec<String>) -> String {
    match terms.len() {
        0 => format_bool(is_conjunction),
        1 => terms.remove(0),
        _ => format!("({})", terms.join(if is_conjunction { " AND " } else { " OR " })),
    }
}

fn format_bool(value: bool) -> String {
    if value { "TRUE" } else { "FALSE" }.to_owned()
}

fn quote_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// ActiveMQ negates a positive literal, which does not exist for the minimum of an integer type.
fn format_number(number: Number) -> String {
    match number {
        Number::Int(i32::MIN) => format!("(-{} - 1)", i32::MAX),
        Number::Long(i64::MIN) => format!("(-{} - 1)", i64::MAX),
        Number::Int(value) => value.to_string(),
        Number::Long(value) => value.to_string(),
        Number::Float(_) | Number::Double(_) => format!("{:?}", number.to_double()),
    }
}

fn is_literal(operand: &Operand) -> bool {
    !matches!(operand, Operand::Field(_) | Operand::Chain(..))
}

fn is_double(operand: &Operand) -> bool {
    match operand {
        Operand::Chain(first, operations) => {
            is_double(first) || operations.iter().any(|(_, right)| is_double(right))
        }
        _ => matches!(operand, Operand::Number(Number::Double(_))),
    }
}

fn get_comparison_symbol(operator: Comparison) -> &'static str {
    match operator {
        Comparison::Equal => "=",
        Comparison::NotEqual => "<>",
        Comparison::Less => "<",
        Comparison::LessOrEqual => "<=",
        Comparison::Greater => ">",
        Comparison::GreaterOrEqual => ">=",
    }
}

/// Returns the operator that gives the same result for swapped operands.
fn reverse_comparison(operator: Comparison) -> Comparison {
    match operator {
        Comparison::Equal | Comparison::NotEqual => operator,
        Comparison::Less => Comparison::Greater,
        Comparison::LessOrEqual => Comparison::GreaterOrEqual,
        Comparison::Greater => Comparison::Less,
        Comparison::GreaterOrEqual => Comparison::LessOrEqual,
    }
}

#[cfg(test)]
mod tests {
    use super::SelectorDialect::{Artemis, Classic};
    use super::*;

    #[test]
    fn filter_has_negations_only_on_null_checked_predicates() {
        for (text, expected) in [
            ("a='it''s'  and b < 5", "(a = 'it''s' AND b < 5)"),
            ("NOT (a = 'x' OR b IS NULL)", "((a IS NOT NULL AND NOT (a = 'x')) AND b IS NOT NULL)"),
            ("NOT NOT a", "a = TRUE"),
            ("5 < a", "a > 5 AND a <= 1e999"),
            ("a LIKE 'x' OR b LIKE '!%' ESCAPE '!'", "(a LIKE 'x' OR b LIKE '!%' ESCAPE '!')"),
            // `--` starts a comment in ActiveMQ.
            ("1--2 = 3", "(1 - -2) = 3"),
        ] {
            assert_eq!(Selector::parse(text).unwrap().format_filter(Classic).unwrap(), expected);
        }
    }

    #[test]
    fn artemis_filter_translates_only_delivery_mode_values() {
        let selector = Selector::parse("JMSDeliveryMode = 'PERSISTENT' AND kind = 'PERSISTENT'");
        let filter = selector.unwrap().format_filter(Artemis).unwrap();
        assert_eq!(filter, "(AMQDurable = 'DURABLE' AND kind = ('P' + 'ERSISTENT'))");
    }

    #[test]
    fn stored_filter_is_equivalent_only_with_same_condition() {
        let selector =
            Selector::parse("NOT a / 2 = 1 AND JMSPriority > 4 AND b IN ('x', 'y')").unwrap();
        for (filter, expected) in [
            ("not a/2=1 and JMSPriority>4 and b in ('y','x')", true),
            ("(NOT( a / 2 = 1) AND AMQPriority > 4 AND b IN ('x', 'y'))", true),
            ("NOT a / 2 = 1 AND JMSPriority > 5 AND b IN ('x', 'y')", false),
            ("XPATH '/order'", false),
        ] {
            assert_eq!(selector.is_equivalent_filter(filter, Artemis), expected, "{filter}");
        }
    }
}

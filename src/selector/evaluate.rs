//! Evaluates a selector's syntax tree against a message, in SQL's three-valued logic.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::cmp::Ordering;

use smallvec::SmallVec;

use super::ast::{Comparison, Condition, Field, HeaderIdentifier, Operand};
use super::number::{Number, Operator};
use crate::message::{DeliveryMode, Message, Value};

/// `None` is unknown.
type TruthValue = Option<bool>;

/// The value of an operand.
pub(super) enum SqlValue<'a> {
    Null,
    Bool(bool),
    Number(Number),
    Text(Cow<'a, str>),
    /// The result of arithmetic on a string or a boolean. Comparing it with a non-null value is
    /// false.
    TypeMismatch,
}

/// The message that a selector is evaluated against.
pub(super) struct EvaluationContext<'m> {
    message: &'m Message,
    /// The message id as text. Ids are stored as integers and formatted only on demand.
    id_text: OnceCell<Option<SmallVec<u8, 40>>>,
}

impl<'m> EvaluationContext<'m> {
    #[inline]
    pub(super) fn new(message: &'m Message) -> Self {
        Self { message, id_text: OnceCell::new() }
    }

    pub(super) fn evaluate_condition(&self, condition: &Condition) -> TruthValue {
        use Comparison::{Greater, GreaterOrEqual, Less, LessOrEqual};
        match condition {
            Condition::Constant(value) => Some(*value),
            Condition::BooleanField(field) => match self.get_field(field) {
                SqlValue::Bool(value) => Some(value),
                _ => None,
            },
            Condition::Not(inner) => self.evaluate_condition(inner).map(|value| !value),
            Condition::All(operands) | Condition::Any(operands) => {
                let values = operands.iter().map(|inner| self.evaluate_condition(inner));
                combine_truth_values(matches!(condition, Condition::Any(_)), values)
            }
            Condition::TextEquals(field, expected) => {
                self.evaluate_text_predicate(field, |text| text == &**expected)
            }
            Condition::In(field, list) => {
                self.evaluate_text_predicate(field, |text| list.contains(text))
            }
            Condition::NotIn(field, list) => {
                self.evaluate_text_predicate(field, |text| !list.contains(text))
            }
            Condition::Like(field, pattern) => {
                self.evaluate_text_predicate(field, |text| pattern.matches(text))
            }
            Condition::IsNull(field) => Some(matches!(self.get_field(field), SqlValue::Null)),
            Condition::Compare(operator, operands) => compare_values(
                &self.evaluate_operand(&operands[0]),
                *operator,
                &self.evaluate_operand(&operands[1]),
            ),
            Condition::Between { operands, is_negated } => {
                let [value, low, high] =
                    operands.each_ref().map(|operand| self.evaluate_operand(operand));
                let (low_operator, high_operator) =
                    if *is_negated { (Less, Greater) } else { (GreaterOrEqual, LessOrEqual) };
                let low_result = compare_values(&value, low_operator, &low);
                let high_result = compare_values(&value, high_operator, &high);
                combine_truth_values(*is_negated, [low_result, high_result])
            }
        }
    }

    #[inline]
    fn evaluate_text_predicate(
        &self,
        field: &Field,
        predicate: impl FnOnce(&str) -> bool,
    ) -> TruthValue {
        match self.get_field(field) {
            SqlValue::Null => None,
            SqlValue::Text(text) => Some(predicate(&text)),
            _ => Some(false),
        }
    }

    fn evaluate_operand<'a>(&'a self, operand: &'a Operand) -> SqlValue<'a> {
        match operand {
            Operand::Field(field) => self.get_field(field),
            Operand::Number(number) => SqlValue::Number(*number),
            Operand::Text(text) => SqlValue::Text(Cow::Borrowed(text)),
            Operand::Condition(condition) => {
                self.evaluate_condition(condition).map_or(SqlValue::Null, SqlValue::Bool)
            }
            Operand::Chain(first, operations) => {
                operations.iter().fold(self.evaluate_operand(first), |left, (operator, right)| {
                    apply_arithmetic(left, *operator, self.evaluate_operand(right))
                })
            }
        }
    }

    #[inline]
    pub(super) fn get_field(&self, field: &Field) -> SqlValue<'_> {
        match field {
            Field::Property(name) => {
                self.message.property(name).map_or(SqlValue::Null, SqlValue::from)
            }
            Field::Header(header) => self.get_header(*header).unwrap_or(SqlValue::Null),
        }
    }

    fn get_header(&self, header: HeaderIdentifier) -> Option<SqlValue<'_>> {
        let message = self.message;
        let value: Value<'_> = match header {
            HeaderIdentifier::CorrelationId => message.correlation_id()?.into(),
            HeaderIdentifier::DeliveryMode => match message.delivery_mode()? {
                DeliveryMode::Persistent => "PERSISTENT".into(),
                DeliveryMode::NonPersistent => "NON_PERSISTENT".into(),
            },
            HeaderIdentifier::MessageId => {
                let format_id = || Some(message.id()?.with_text(|text| text.as_bytes().into()));
                str::from_utf8(self.id_text.get_or_init(format_id).as_ref()?).ok()?.into()
            }
            HeaderIdentifier::Priority => message.priority().into(),
            HeaderIdentifier::Timestamp => message.timestamp_millis().cast_signed().into(),
            HeaderIdentifier::Type => message.message_type()?.into(),
        };
        Some(value.into())
    }
}

impl<'a> From<Value<'a>> for SqlValue<'a> {
    #[inline]
    fn from(value: Value<'a>) -> Self {
        match value {
            Value::Bool(value) => Self::Bool(value),
            Value::Byte(number) => Self::Number(Number::Int(number.into())),
            Value::Short(number) => Self::Number(Number::Int(number.into())),
            Value::Int(number) => Self::Number(Number::Int(number)),
            Value::Long(number) => Self::Number(Number::Long(number)),
            Value::Float(number) => Self::Number(Number::Float(number)),
            Value::Double(number) => Self::Number(Number::Double(number)),
            Value::String(text) => Self::Text(text),
            // Properties cannot have these types.
            Value::Char(_) | Value::Bytes(_) | Value::Null => Self::Null,
        }
    }
}

/// Evaluates `OR` if `short_circuit_value` is true, and `AND` if it is false.
#[inline]
fn combine_truth_values(
    short_circuit_value: bool,
    operands: impl IntoIterator<Item = TruthValue>,
) -> TruthValue {
    let mut result = Some(!short_circuit_value);
    for operand in operands {
        match operand {
            Some(value) if value == short_circuit_value => return operand,
            Some(_) => {}
            None => result = None,
        }
    }
    result
}

#[inline]
fn compare_values(left: &SqlValue<'_>, operator: Comparison, right: &SqlValue<'_>) -> TruthValue {
    let is_equal = match (left, right) {
        (SqlValue::Null, _) | (_, SqlValue::Null) => return None,
        (SqlValue::Number(left), SqlValue::Number(right)) => {
            return Some(satisfies_comparison(operator, left.compare(*right)));
        }
        (SqlValue::Text(left), SqlValue::Text(right)) => left == right,
        (SqlValue::Bool(left), SqlValue::Bool(right)) => left == right,
        _ => return Some(false),
    };
    Some(match operator {
        Comparison::Equal => is_equal,
        Comparison::NotEqual => !is_equal,
        _ => false,
    })
}

#[inline]
fn satisfies_comparison(operator: Comparison, ordering: Option<Ordering>) -> bool {
    match operator {
        Comparison::Equal => ordering.is_some_and(Ordering::is_eq),
        Comparison::NotEqual => ordering.is_none_or(Ordering::is_ne),
        Comparison::Less => ordering.is_some_and(Ordering::is_lt),
        Comparison::LessOrEqual => ordering.is_some_and(Ordering::is_le),
        Comparison::Greater => ordering.is_some_and(Ordering::is_gt),
        Comparison::GreaterOrEqual => ordering.is_some_and(Ordering::is_ge),
    }
}

fn apply_arithmetic<'a>(
    left: SqlValue<'_>,
    operator: Operator,
    right: SqlValue<'_>,
) -> SqlValue<'a> {
    match (left, right) {
        (SqlValue::Null, _) | (_, SqlValue::Null) => SqlValue::Null,
        (SqlValue::Number(left), SqlValue::Number(right)) => {
            left.apply_operator(operator, right).map_or(SqlValue::Null, SqlValue::Number)
        }
        _ => SqlValue::TypeMismatch,
    }
}

//! Hash keys for equality predicates.
//!
//! Java's numeric promotion makes equality intransitive: the longs 2^53 and 2^53 + 1 differ, but
//! both equal the double 2^53. A single key therefore cannot represent a number. Literals are
//! indexed in one table per kind, and an integer is also indexed by its float and double roundings.
//! A message has one key per table, which equals a literal's key exactly when the predicate is
//! true.

use std::borrow::Cow;

use super::ast::{Comparison, Condition, Field, Operand};
use super::evaluate::{EvaluationContext, SqlValue};
use super::number::Number;

/// Identifies the hash table for one field and one kind of literal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct TableId {
    field: Field,
    literal_kind: LiteralKind,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum LiteralKind {
    /// Strings, booleans, ints and longs.
    Exact,
    Float,
    Double,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum IndexKey<'a> {
    Text(Cow<'a, str>),
    Bool(bool),
    Integer(i64),
    Float(u32),
    Double(u64),
}

// Adding zero normalizes -0.0 to 0.0, because the two compare equal.
impl IndexKey<'_> {
    fn from_float(number: Number) -> Self {
        Self::Float((number.to_float() + 0.0).to_bits())
    }

    fn from_double(number: Number) -> Self {
        Self::Double((number.to_double() + 0.0).to_bits())
    }
}

impl TableId {
    #[inline]
    pub(super) fn get_message_key<'a>(
        &self,
        context: &'a EvaluationContext<'_>,
    ) -> Option<IndexKey<'a>> {
        Some(match (self.literal_kind, context.get_field(&self.field)) {
            (LiteralKind::Exact, SqlValue::Text(text)) => IndexKey::Text(text),
            (LiteralKind::Exact, SqlValue::Bool(flag)) => IndexKey::Bool(flag),
            (LiteralKind::Exact, SqlValue::Number(number)) => match number {
                Number::Float(_) => IndexKey::from_float(number),
                Number::Double(_) => IndexKey::from_double(number),
                Number::Int(_) | Number::Long(_) => IndexKey::Integer(number.to_integer()?),
            },
            // A float literal is widened, so it can equal only a double that a float represents
            // exactly.
            (LiteralKind::Float, SqlValue::Number(Number::Double(value)))
                if f64::from(value as f32) != value =>
            {
                return None;
            }
            (LiteralKind::Float, SqlValue::Number(number)) => IndexKey::from_float(number),
            (LiteralKind::Double, SqlValue::Number(number)) => IndexKey::from_double(number),
            _ => return None,
        })
    }
}

/// A condition that is true exactly when a message's key for `table` is among `keys`.
pub(super) struct EqualityPredicate {
    pub(super) table: TableId,
    pub(super) keys: Vec<IndexKey<'static>>,
}

impl EqualityPredicate {
    pub(super) fn from_condition(condition: &Condition) -> Option<Self> {
        let create_text_key = |text: &str| IndexKey::Text(text.to_owned().into());
        let (field, (literal_kind, keys)) = match condition {
            Condition::TextEquals(field, text) => {
                (field, (LiteralKind::Exact, vec![create_text_key(text)]))
            }
            Condition::In(field, list) => {
                let keys = list.iter().map(|text| create_text_key(text)).collect();
                (field, (LiteralKind::Exact, keys))
            }
            Condition::Compare(Comparison::Equal, operands) => match &**operands {
                [Operand::Field(field), literal] | [literal, Operand::Field(field)] => {
                    (field, get_literal_keys(literal)?)
                }
                _ => return None,
            },
            Condition::Any(alternatives) => return Self::from_disjunction(alternatives),
            _ => return None,
        };
        Some(Self { table: TableId { field: field.clone(), literal_kind }, keys })
    }

    /// Yields the keys of the literals without rounding. Large longs share their rounded keys,
    /// which only a float or a double looks up, so those keys do not indicate selectivity.
    pub(super) fn iterate_unrounded_keys(&self) -> impl Iterator<Item = &IndexKey<'static>> {
        let is_exact = self.table.literal_kind == LiteralKind::Exact;
        self.keys.iter().filter(move |key| {
            !(is_exact && matches!(key, IndexKey::Float(_) | IndexKey::Double(_)))
        })
    }

    /// Merges the operands of `OR`. `IN` accepts only strings, so a list of numbers is written `n = 1 OR n = 2`.
    fn from_disjunction(alternatives: &[Condition]) -> Option<Self> {
        let mut predicates = alternatives.iter().map(Self::from_condition);
        let mut union = predicates.next()??;
        for predicate in predicates {
            let predicate = predicate.filter(|predicate| predicate.table == union.table)?;
            union.keys.extend(predicate.keys);
        }
        Some(union)
    }
}

fn get_literal_keys(literal: &Operand) -> Option<(LiteralKind, Vec<IndexKey<'static>>)> {
    Some(match *literal {
        Operand::Number(number @ Number::Float(_)) => {
            (LiteralKind::Float, vec![IndexKey::from_float(number)])
        }
        Operand::Number(number @ Number::Double(_)) => {
            (LiteralKind::Double, vec![IndexKey::from_double(number)])
        }
        Operand::Number(number) => (
            LiteralKind::Exact,
            vec![
                IndexKey::Integer(number.to_integer()?),
                IndexKey::from_float(number),
                IndexKey::from_double(number),
            ],
        ),
        Operand::Condition(ref condition) => match **condition {
            Condition::Constant(flag) => (LiteralKind::Exact, vec![IndexKey::Bool(flag)]),
            _ => return None,
        },
        _ => return None,
    })
}

//! The syntax tree of a selector. Operator chains are lists, so only parentheses add depth, and the
//! nesting limit bounds all recursion over the tree, including `Drop`.

use super::like::LikePattern;
use super::number::{Number, Operator};

/// An expression that evaluates to true, false or unknown.
pub(super) enum Condition {
    Constant(bool),
    /// A boolean property used as a condition.
    BooleanField(Field),
    Not(Box<Condition>),
    All(Vec<Condition>),
    Any(Vec<Condition>),
    /// `field = 'text'`, the most common predicate, which has a fast path.
    TextEquals(Field, Box<str>),
    Compare(Comparison, Box<[Operand; 2]>),
    /// The value, the lower bound and the upper bound. `NOT BETWEEN` is not the negation of
    /// `BETWEEN`: both are false for a string or NaN.
    Between {
        operands: Box<[Operand; 3]>,
        is_negated: bool,
    },
    In(Field, Box<foldhash::HashSet<Box<str>>>),
    /// Like `<>`, this is false for a value that is not a string, so it is not the negation of `In`.
    NotIn(Field, Box<foldhash::HashSet<Box<str>>>),
    Like(Field, Box<LikePattern>),
    IsNull(Field),
}

impl Condition {
    /// Flattens nested `AND` conditions into their operands.
    pub(super) fn collect_conjuncts(&self) -> Vec<&Self> {
        match self {
            Self::All(operands) => operands.iter().flat_map(Self::collect_conjuncts).collect(),
            _ => vec![self],
        }
    }
}

/// An expression that evaluates to a value.
pub(super) enum Operand {
    Field(Field),
    Number(Number),
    Text(Box<str>),
    Condition(Box<Condition>),
    /// Left-associative operations. A unary sign is a multiplication by 1 or -1.
    Chain(Box<Operand>, Vec<(Operator, Operand)>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Field {
    Property(Box<str>),
    Header(HeaderIdentifier),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum HeaderIdentifier {
    CorrelationId,
    DeliveryMode,
    MessageId,
    Priority,
    Timestamp,
    Type,
}

impl Field {
    /// Returns `None` for a header that JMS excludes from selectors.
    pub(super) fn from_identifier(name: &str) -> Option<Self> {
        let header = match name {
            "JMSCorrelationID" => HeaderIdentifier::CorrelationId,
            "JMSDeliveryMode" => HeaderIdentifier::DeliveryMode,
            "JMSMessageID" => HeaderIdentifier::MessageId,
            "JMSPriority" => HeaderIdentifier::Priority,
            "JMSTimestamp" => HeaderIdentifier::Timestamp,
            "JMSType" => HeaderIdentifier::Type,
            "JMSDeliveryTime" | "JMSDestination" | "JMSExpiration" | "JMSRedelivered"
            | "JMSReplyTo" => return None,
            _ => return Some(Self::Property(name.into())),
        };
        Some(Self::Header(header))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

//! Java's numbers: binary numeric promotion, wrapping integers and IEEE 754 floats.

use std::cmp::Ordering;

/// A number after unary promotion, which turns a byte or short into an int.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Number {
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
}

/// A binary arithmetic operator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}

/// Two numbers after binary numeric promotion, widened without loss to 64 bits.
enum PromotedPair {
    Integer(i64, i64),
    FloatingPoint(f64, f64),
}

impl Number {
    /// Returns the value of an int or a long.
    pub(super) fn to_integer(self) -> Option<i64> {
        match self {
            Self::Int(value) => Some(value.into()),
            Self::Long(value) => Some(value),
            Self::Float(_) | Self::Double(_) => None,
        }
    }

    pub(super) fn to_float(self) -> f32 {
        match self {
            // Converting through a double would round twice.
            Self::Long(value) => value as f32,
            _ => self.to_double() as f32,
        }
    }

    pub(super) fn to_double(self) -> f64 {
        match self {
            Self::Int(value) => value.into(),
            Self::Long(value) => value as f64,
            Self::Float(value) => value.into(),
            Self::Double(value) => value,
        }
    }

    #[inline]
    fn promote(self, other: Self) -> PromotedPair {
        if let (Some(a), Some(b)) = (self.to_integer(), other.to_integer()) {
            PromotedPair::Integer(a, b)
        } else if self.is_double() || other.is_double() {
            PromotedPair::FloatingPoint(self.to_double(), other.to_double())
        } else {
            PromotedPair::FloatingPoint(self.to_float().into(), other.to_float().into())
        }
    }

    fn is_double(self) -> bool {
        matches!(self, Self::Double(_))
    }

    /// Returns `None` if either number is NaN.
    #[inline]
    pub(super) fn compare(self, other: Self) -> Option<Ordering> {
        match self.promote(other) {
            PromotedPair::Integer(a, b) => a.partial_cmp(&b),
            PromotedPair::FloatingPoint(a, b) => a.partial_cmp(&b),
        }
    }

    /// Returns `None` for an integer division by zero, where Java throws an exception.
    ///
    /// Narrowing a 64-bit result equals the 32-bit operation: truncation wraps, and a double has
    /// more than twice the precision of a float, so rounding twice is exact.
    pub(super) fn apply_operator(self, operator: Operator, other: Self) -> Option<Self> {
        Some(match self.promote(other) {
            PromotedPair::Integer(a, b) => {
                let result = match operator {
                    Operator::Add => a.wrapping_add(b),
                    Operator::Subtract => a.wrapping_sub(b),
                    Operator::Multiply => a.wrapping_mul(b),
                    Operator::Divide if b == 0 => return None,
                    Operator::Divide => a.wrapping_div(b),
                };
                let is_int = matches!((self, other), (Self::Int(_), Self::Int(_)));
                if is_int { Self::Int(result as i32) } else { Self::Long(result) }
            }
            PromotedPair::FloatingPoint(a, b) => {
                let result = match operator {
                    Operator::Add => a + b,
                    Operator::Subtract => a - b,
                    Operator::Multiply => a * b,
                    Operator::Divide => a / b,
                };
                let is_double = self.is_double() || other.is_double();
                if is_double { Self::Double(result) } else { Self::Float(result as f32) }
            }
        })
    }
}

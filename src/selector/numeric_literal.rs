//! Numeric literals in Java's syntax (Java Language Specification, 3.10.1 and 3.10.2).

use super::identifier;
use super::number::Number;

const MALFORMED_ERROR: &str = "this is not a well-formed number";
const LONG_RANGE_ERROR: &str = "this number is outside the range of a long";

/// Returns the length of the numeric literal at the start of `text`. Adjacent letters are included,
/// so that `5x` is one malformed number instead of a number and an identifier.
pub(super) fn scan_literal_length(text: &str) -> usize {
    let markers = get_exponent_markers(matches!(text.get(..2), Some("0x" | "0X")));
    let mut previous = ' ';
    text.find(|character: char| {
        let is_exponent_sign = matches!(character, '+' | '-') && markers.contains(&previous);
        previous = character;
        !(identifier::is_identifier_part(character) || character == '.' || is_exponent_sign)
    })
    .unwrap_or(text.len())
}

/// Parses an unsigned `literal` and applies the sign, because `i64::MIN` has no positive
/// counterpart.
pub(super) fn parse_literal(literal: &str, is_negative: bool) -> Result<Number, &'static str> {
    match (literal.get(..2), literal.get(2..)) {
        (Some("0x" | "0X"), Some(hex)) if hex.contains(['.', 'p', 'P']) => {
            parse_floating_point(hex, 16, is_negative)
        }
        (Some("0x" | "0X"), Some(hex)) => parse_integer(hex, 16, is_negative),
        (Some("0b" | "0B"), Some(binary)) => parse_integer(binary, 2, is_negative),
        _ if literal.contains(['.', 'e', 'E']) || literal.ends_with(['f', 'F', 'd', 'D']) => {
            parse_floating_point(literal, 10, is_negative)
        }
        _ => parse_integer(literal, if literal.starts_with('0') { 8 } else { 10 }, is_negative),
    }
}

fn get_exponent_markers(is_hex: bool) -> [char; 2] {
    if is_hex { ['p', 'P'] } else { ['e', 'E'] }
}

/// Returns whether `text` is one or more digits, with underscores only between digits.
fn is_digits(text: &str, radix: u32) -> bool {
    let inner = text.trim_matches('_');
    !text.is_empty() && inner == text && text.chars().all(|c| c == '_' || c.is_digit(radix))
}

fn parse_integer(text: &str, radix: u32, is_negative: bool) -> Result<Number, &'static str> {
    let digits = text.strip_suffix(['l', 'L']).unwrap_or(text);
    if !is_digits(digits, radix) {
        let is_valid_decimal = radix == 8 && is_digits(digits, 10);
        return Err(if is_valid_decimal {
            "a number that starts with 0 is octal, so it cannot have an 8 or a 9"
        } else {
            MALFORMED_ERROR
        });
    }
    let magnitude =
        u64::from_str_radix(&digits.replace('_', ""), radix).map_err(|_| LONG_RANGE_ERROR)?;
    let signed_value = if is_negative { -i128::from(magnitude) } else { magnitude.into() };
    let value = match radix {
        10 => i64::try_from(signed_value).map_err(|_| LONG_RANGE_ERROR)?,
        // In the other radixes, the digits are a long's two's complement representation.
        _ => signed_value as i64,
    };
    Ok(match i32::try_from(value) {
        Ok(value) if digits.len() == text.len() => Number::Int(value),
        _ => Number::Long(value),
    })
}

fn parse_floating_point(text: &str, radix: u32, is_negative: bool) -> Result<Number, &'static str> {
    let is_float = text.ends_with(['f', 'F']);
    let text = text.strip_suffix(['f', 'F', 'd', 'D']).unwrap_or(text);
    let (significand, exponent) = match text.split_once(get_exponent_markers(radix == 16)) {
        Some(parts) => parts,
        None if radix == 16 => {
            return Err("a hexadecimal fraction requires an exponent, such as p0");
        }
        None => (text, "0"),
    };
    let (integer_part, fraction) = significand.split_once('.').unwrap_or((significand, ""));
    let is_well_formed =
        [integer_part, fraction].iter().all(|part| part.is_empty() || is_digits(part, radix))
            && integer_part.len() + fraction.len() > 0
            && is_digits(exponent.strip_prefix(['+', '-']).unwrap_or(exponent), 10);
    if !is_well_formed {
        return Err(MALFORMED_ERROR);
    }

    let normalized = text.replace('_', "");
    let round = |precision, min_exp| {
        round_hexadecimal(integer_part, fraction, exponent, precision, min_exp)
    };
    let magnitude = match (radix, is_float) {
        (10, true) => normalized.parse::<f32>().map_err(|_| MALFORMED_ERROR)?.into(),
        (10, false) => normalized.parse().map_err(|_| MALFORMED_ERROR)?,
        (_, true) => (round(f32::MANTISSA_DIGITS, f32::MIN_EXP) as f32).into(),
        (_, false) => round(f64::MANTISSA_DIGITS, f64::MIN_EXP),
    };
    let has_underflowed =
        magnitude == 0.0 && significand.contains(|c| !matches!(c, '0' | '.' | '_'));
    let value = if is_negative { -magnitude } else { magnitude };
    match (value.is_infinite() || has_underflowed, is_float) {
        (false, true) => Ok(Number::Float(value as f32)),
        (false, false) => Ok(Number::Double(value)),
        (true, true) => Err("this number is outside the range of a float"),
        (true, false) => Err("this number is outside the range of a double"),
    }
}

/// Rounds a hexadecimal fraction, to nearest and ties to even, for a type with `precision` bits
/// and the given `MIN_EXP`.
fn round_hexadecimal(
    integer_part: &str,
    fraction: &str,
    exponent: &str,
    precision: u32,
    min_exp: i32,
) -> f64 {
    let parse_digits =
        |text: &str| -> Vec<u32> { text.chars().filter_map(|c| c.to_digit(16)).collect() };
    let fraction = parse_digits(fraction);
    let saturated_exponent = if exponent.starts_with('-') { i32::MIN } else { i32::MAX };
    let mut scale = i64::from(exponent.replace('_', "").parse().unwrap_or(saturated_exponent))
        - 4 * fraction.len() as i64;

    let mut bits = 0_u128;
    for digit in parse_digits(integer_part).into_iter().chain(fraction) {
        if bits >> 100 == 0 {
            bits = bits << 4 | u128::from(digit);
        } else {
            // These low-order digits only set the sticky bit, which breaks a rounding tie.
            bits |= u128::from(digit != 0);
            scale += 4;
        }
    }

    let min_scale = i64::from(min_exp) - i64::from(precision);
    let excess_bits = i64::from(u128::BITS - bits.leading_zeros()) - i64::from(precision);
    let shift = excess_bits.max(min_scale - scale).clamp(0, 127);
    let mantissa = bits >> shift;
    let remainder = bits & ((1 << shift) - 1);
    let round_up = (2 * remainder, mantissa & 1) > (1 << shift, 0);
    // Scale by two exact factors, because 2^scale may be out of range when the result is not.
    let scale = (scale + shift).clamp(-2000, 2000);
    let power_of_two = |exponent: i64| f64::from_bits(((exponent + 1023) as u64) << 52);
    (mantissa + u128::from(round_up)) as f64
        * power_of_two(scale / 2)
        * power_of_two(scale - scale / 2)
}

#[cfg(test)]
mod tests {
    use super::Number::{Double, Float, Int, Long};
    use super::*;

    #[test]
    fn valid_java_literals_parse_to_expected_value_and_type() {
        for (literal, value) in [
            ("0", Int(0)),
            ("0L", Long(0)),
            ("1_000__000", Int(1_000_000)),
            ("2147483648", Long(1 << 31)),
            ("0_17", Int(15)),
            ("0b1_01", Int(5)),
            ("0B1l", Long(1)),
            ("0x1f", Int(31)),
            ("0x1d", Int(29)),
            ("0xFFFFFFFF", Long(0xFFFF_FFFF)),
            ("0xFFFFFFFFFFFFFFFFL", Long(-1)),
            ("09.5", Double(9.5)),
            ("09f", Float(9.0)),
            ("1_0.2_5e0_1d", Double(102.5)),
            (".1F", Float(0.1)),
            ("0e999", Double(0.0)),
            ("0x1.8p1", Double(3.0)),
            ("0x.8P-1f", Float(0.25)),
            ("0x0p99999999999", Double(0.0)),
            ("0x1.fffffffffffffP+1023", Double(f64::MAX)),
            ("0x0.0000000000001P-1022", Double(5e-324)),
            ("0x1.fffffeP+127f", Float(f32::MAX)),
            ("0x0.000002P-126f", Float(1e-45)),
            ("0x1.000001p0f", Float(1.0)),
            ("0x1.000003p0f", Float(1.0 + 2.0 * f32::EPSILON)),
            ("0x1.0000010000000000000000000000000000001p0f", Float(1.0 + f32::EPSILON)),
        ] {
            assert_eq!(scan_literal_length(&format!("{literal}+1")), literal.len(), "{literal}");
            assert_eq!(parse_literal(literal, false), Ok(value), "{literal}");
        }
    }

    #[test]
    fn minimum_int_and_long_require_negative_sign() {
        assert_eq!(parse_literal("2147483648", true), Ok(Int(i32::MIN)));
        assert_eq!(parse_literal("9223372036854775808", true), Ok(Long(i64::MIN)));
        assert_eq!(parse_literal("9223372036854775808", false), Err(LONG_RANGE_ERROR));
        assert_eq!(parse_literal("9223372036854775809", true), Err(LONG_RANGE_ERROR));
    }

    #[test]
    fn invalid_java_literals_are_rejected() {
        for literal in [
            "08",
            "1_",
            "0x_1",
            "0x",
            "0b2",
            "1_.0",
            "1._0",
            "1e_1",
            "1e",
            "1.0L",
            "1ff",
            "0x1.8",
            "0x.p1",
            "1e309",
            "1e-400",
            "1e39f",
            "1e-50f",
            "0x1p1024",
            "0x1p-1075",
            "0x1p-99999999999",
            "0x10000000000000000",
            "1é",
        ] {
            assert!(parse_literal(literal, false).is_err(), "{literal}");
        }
    }
}

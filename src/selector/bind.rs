//! Substitutes literals for placeholders, in syntax that ActiveMQ's parsers also accept.

use super::lexer::{Lexer, Token};
use crate::error::SelectorError;
use crate::message::Value;

/// Replaces each `?` outside a string with the next value.
pub(super) fn substitute_placeholders<'a>(
    template: &str,
    mut values: impl Iterator<Item = Value<'a>>,
) -> Result<String, SelectorError> {
    let mut lexer = Lexer::new(template);
    let mut text = String::new();
    let mut copied_length = 0;
    loop {
        let (token, offset) = lexer.next_token()?;
        let create_error = |reason| SelectorError::new(template, offset, reason);
        match token {
            Token::Placeholder => {
                let value = values
                    .next()
                    .ok_or_else(|| create_error("no value remains for this `?` placeholder"))?;
                let literal = format_literal(&value)
                    .ok_or_else(|| create_error("NaN, infinity, bytes and null have no literal"))?;
                text.push_str(&template[copied_length..offset]);
                copied_length = offset + 1;
                // Spaces prevent a literal from merging with an adjacent token, as in `'a'?` or
                // `?L`.
                if !text.is_empty() && !text.ends_with([' ', '(']) {
                    text.push(' ');
                }
                text.push_str(&literal);
                if template[copied_length..].starts_with(|next| !matches!(next, ' ' | ')' | ',')) {
                    text.push(' ');
                }
            }
            Token::End if values.next().is_some() => {
                return Err(create_error("there are more values than `?` placeholders"));
            }
            Token::End => return Ok(text + &template[copied_length..]),
            _ => {}
        }
    }
}

fn format_literal(value: &Value<'_>) -> Option<String> {
    Some(match *value {
        Value::Bool(true) => "TRUE".into(),
        Value::Bool(false) => "FALSE".into(),
        Value::Byte(number) => number.to_string(),
        Value::Short(number) => number.to_string(),
        Value::Int(number) => number.to_string(),
        // ActiveMQ reads a leading 0 as octal, and rejects a suffix after it.
        Value::Long(0) => "0".into(),
        Value::Long(number) => format!("{number}L"),
        // ActiveMQ has no float suffix. Widening is exact, so the float still equals its literal.
        Value::Float(number) => return format_literal(&Value::Double(number.into())),
        Value::Double(number) => number.is_finite().then(|| format!("{number:?}"))?,
        Value::Char(character) => return format_literal(&character.to_string().into()),
        Value::Bytes(_) | Value::Null => return None,
        Value::String(ref text) => format!("'{}'", text.replace('\'', "''")),
    })
}

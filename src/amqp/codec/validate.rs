//! Structural validation of encoded values: sizes, item counts and nesting depth.
//!
//! `serde_amqp` recurses without a limit and trusts encoded sizes, so all its input is validated
//! here first. The high four bits of a format code determine the layout (AMQP 1.0, section 1.2).

use super::compound::write_compound;
use super::errors::create_malformed_error;
use crate::error::Error;

/// The maximum nesting depth of lists, maps and descriptors. The protocol needs about 8.
pub(crate) const MAX_DEPTH: usize = 32;

const DESCRIBED: u8 = 0x00;
const NULL: u8 = 0x40;
const EMPTY_LIST: u8 = 0x45;
const LISTS: [u8; 3] = [EMPTY_LIST, 0xc0, 0xd0];
const MAPS: [u8; 2] = [0xc1, 0xd1];
const STRINGS_AND_SYMBOLS: [u8; 4] = [0xa1, 0xb1, 0xa3, 0xb3];
/// This bit is set in format codes whose size and count fields are four bytes long.
const WIDE_SIZE_BIT: u8 = 0x10;

/// Exactly one encoded value whose size and count fields match its content.
#[derive(Clone, Copy)]
pub(crate) struct ValidatedValue<'a> {
    bytes: &'a [u8],
    has_undecodable_array: bool,
}

/// Validates the first value of `input` and advances `input` past it.
pub(crate) fn split_validated_value<'a>(input: &mut &'a [u8]) -> Result<ValidatedValue<'a>, Error> {
    let start = *input;
    let has_undecodable_array = skip_value(input, MAX_DEPTH)?;
    let bytes = &start[..start.len() - input.len()];
    Ok(ValidatedValue { bytes, has_undecodable_array })
}

impl<'a> ValidatedValue<'a> {
    pub(crate) fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Returns the descriptor of a described value, or else the value itself.
    pub(crate) fn descriptor(self) -> Self {
        let Some(content) = self.get_content() else {
            return self;
        };
        Self {
            bytes: &self.bytes[..self.bytes.len() - content.bytes.len()],
            has_undecodable_array: false,
        }
    }

    /// Returns the content that follows the descriptor of a described value.
    pub(crate) fn get_content(self) -> Option<Self> {
        let mut remaining = self.bytes.strip_prefix(&[DESCRIBED])?;
        split_validated_value(&mut remaining).ok()?;
        Some(Self { bytes: remaining, ..self })
    }

    pub(crate) fn as_list(self) -> Option<impl Iterator<Item = Self>> {
        LISTS.contains(&self.bytes[0]).then(|| self.iterate_items())
    }

    pub(crate) fn as_map(self) -> Option<impl Iterator<Item = (Self, Self)>> {
        let mut items = MAPS.contains(&self.bytes[0]).then(|| self.iterate_items())?;
        Some(std::iter::from_fn(move || items.next().zip(items.next())))
    }

    /// Whether the value contains no other value.
    pub(crate) fn is_scalar(self) -> bool {
        matches!(self.bytes[0] >> 4, 0x4..=0xb) && self.bytes[0] != EMPTY_LIST
    }

    /// Returns the content of a binary, a string or a symbol.
    pub(crate) fn get_variable_bytes(self) -> Option<&'a [u8]> {
        let code = self.bytes[0];
        matches!(code >> 4, 0xa | 0xb).then(|| &self.bytes[1 + get_size_field_width(code)..])
    }

    /// Returns the text of a string or a symbol.
    pub(crate) fn as_str(self) -> Option<&'a str> {
        if !STRINGS_AND_SYMBOLS.contains(&self.bytes[0]) {
            return None;
        }
        std::str::from_utf8(self.get_variable_bytes()?).ok()
    }

    pub(crate) fn is_null(self) -> bool {
        self.bytes == [NULL]
    }

    /// Whether the value is or contains an array that `serde_amqp` misparses: one that is empty, or
    /// whose items are not scalars.
    pub(super) fn has_undecodable_array(self) -> bool {
        self.has_undecodable_array
    }

    /// In performative fields, an empty array is equivalent to null (AMQP 1.0, section 1.4).
    pub(super) fn write_with_empty_arrays_as_null(self, output: &mut Vec<u8>) {
        let code = self.bytes[0];
        if !self.has_undecodable_array {
            output.extend(self.bytes);
        } else if let Some(content) = self.get_content() {
            output.extend(self.descriptor().bytes);
            content.write_with_empty_arrays_as_null(output);
        } else if LISTS.contains(&code) || MAPS.contains(&code) {
            write_compound(output, code | WIDE_SIZE_BIT, |items| {
                for item in self.iterate_items() {
                    item.write_with_empty_arrays_as_null(items.begin_item());
                }
            });
        } else if self.split_count().0.iter().all(|&byte| byte == 0) {
            output.push(NULL);
        } else {
            output.extend(self.bytes);
        }
    }

    /// Returns the count field and the items of a list, a map or an array.
    fn split_count(self) -> (&'a [u8], &'a [u8]) {
        let width = get_size_field_width(self.bytes[0]);
        self.bytes
            .get(1 + width..)
            .and_then(|rest| rest.split_at_checked(width))
            .unwrap_or_default()
    }

    /// Iterates over the items of a list, or over the keys and values of a map.
    pub(crate) fn iterate_items(self) -> impl Iterator<Item = Self> {
        let mut remaining = self.split_count().1;
        std::iter::from_fn(move || {
            (!remaining.is_empty()).then(|| split_validated_value(&mut remaining).ok())?
        })
    }
}

fn split_bytes<'a>(input: &mut &'a [u8], len: usize) -> Result<&'a [u8], Error> {
    input.split_off(..len).ok_or_else(|| create_malformed_error("a value is truncated"))
}

/// Returns the byte length of the size and count fields for format `code`.
fn get_size_field_width(code: u8) -> usize {
    if code & WIDE_SIZE_BIT == 0 { 1 } else { 4 }
}

fn read_size_field(input: &mut &[u8], code: u8) -> Result<usize, Error> {
    let bytes = split_bytes(input, get_size_field_width(code))?;
    Ok(bytes.iter().fold(0, |sum, &byte| sum << 8 | byte as usize))
}

/// Advances `input` past one value. Returns whether the value contains an undecodable array.
fn skip_value(input: &mut &[u8], remaining_depth: usize) -> Result<bool, Error> {
    let code = split_bytes(input, 1)?[0];
    skip_content(input, code, remaining_depth)
}

/// Advances `input` past the part of a value that follows its format `code`.
fn skip_content(input: &mut &[u8], code: u8, remaining_depth: usize) -> Result<bool, Error> {
    if code != DESCRIBED && code < 0xc0 {
        return skip_scalar(input, code).map(|()| false);
    }
    let Some(remaining_depth) = remaining_depth.checked_sub(1) else {
        return Err(create_malformed_error(format_args!(
            "values nest deeper than {MAX_DEPTH} levels"
        )));
    };
    if code == DESCRIBED {
        skip_descriptor(input)?;
        return skip_value(input, remaining_depth);
    }
    let size = read_size_field(input, code)?;
    let items = &mut split_bytes(input, size)?;
    let count = read_size_field(items, code)?;
    if count > size || (MAPS.contains(&code) && count % 2 == 1) {
        return Err(create_malformed_error(format_args!(
            "a list or map of {size} bytes has an invalid item count of {count}"
        )));
    }
    let mut has_undecodable_array = false;
    if code < 0xe0 {
        for _ in 0..count {
            has_undecodable_array |= skip_value(items, remaining_depth)?;
        }
    } else if count == 0 {
        return Ok(true);
    } else {
        // Array items share their descriptors and one format code.
        while let Some(rest) = items.strip_prefix(&[DESCRIBED]) {
            *items = rest;
            skip_descriptor(items)?;
            has_undecodable_array = true;
        }
        let code = split_bytes(items, 1)?[0];
        has_undecodable_array |= code >= 0xc0;
        for _ in 0..count {
            skip_content(items, code, remaining_depth)?;
        }
    }
    if items.is_empty() {
        Ok(has_undecodable_array)
    } else {
        Err(create_malformed_error("a list or map has trailing bytes after its items"))
    }
}

fn skip_descriptor(input: &mut &[u8]) -> Result<(), Error> {
    let code = split_bytes(input, 1)?[0];
    skip_scalar(input, code)
}

fn skip_scalar(input: &mut &[u8], code: u8) -> Result<(), Error> {
    let len = match code >> 4 {
        0x4 => 0,
        fixed @ 0x5..=0x9 => 1 << (fixed - 0x5),
        0xa | 0xb => read_size_field(input, code)?,
        _ => {
            return Err(create_malformed_error(format_args!("unexpected format code {code:#04x}")));
        }
    };
    split_bytes(input, len).map(drop)
}

#[cfg(test)]
mod tests {
    use serde_amqp::Value;

    use super::*;
    use crate::amqp::codec::value::decode_value;

    fn encode_nested_list(depth: usize) -> Vec<u8> {
        let value = (0..depth).fold(Value::Int(1), |inner, _| Value::List(vec![inner]));
        serde_amqp::to_vec(&value).unwrap()
    }

    #[test]
    fn nesting_beyond_max_depth_is_rejected() {
        assert!(split_validated_value(&mut &encode_nested_list(MAX_DEPTH)[..]).is_ok());
        let error =
            split_validated_value(&mut &encode_nested_list(MAX_DEPTH + 1)[..]).err().unwrap();
        assert!(error.to_string().contains("deeper than 32"), "{error}");
    }

    #[test]
    fn deeply_nested_descriptors_are_rejected_without_stack_overflow() {
        assert!(split_validated_value(&mut &[0x00, 0x44].repeat(1_000_000)[..]).is_err());
    }

    #[test]
    fn truncated_value_is_rejected() {
        let bytes = encode_nested_list(3);
        assert!((0..bytes.len()).all(|len| split_validated_value(&mut &bytes[..len]).is_err()));
    }

    #[test]
    fn validated_random_value_decodes_without_panic() {
        let codes =
            [0, 1, 2, 3, 4, 0x40, 0x45, 0x53, 0xa1, 0xa3, 0xb1, 0xc0, 0xc1, 0xd0, 0xe0, 0xf0];
        let mut random = fastrand::Rng::with_seed(1);
        let mut decoded = 0;
        for _ in 0..100_000 {
            let bytes = [(); 10].map(|()| random.choice(codes).unwrap());
            if let Ok(value) = split_validated_value(&mut &bytes[..]) {
                decoded += usize::from(decode_value::<Value>(value).is_ok());
            }
        }
        assert!(decoded > 1000);
    }
}

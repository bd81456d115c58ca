//! Escaping and truncation of untrusted text for errors, logs and terminals.

use std::fmt::{self, Write};

/// Displays text with control, line separator and bidirectional formatting characters escaped, so
/// that it cannot move the cursor, end a log line or reorder the output.
pub(crate) struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for character in self.0.chars() {
            if is_control_or_bidi(character) {
                write!(f, "{}", character.escape_default())?;
            } else {
                f.write_char(character)?;
            }
        }
        Ok(())
    }
}

fn is_control_or_bidi(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes `value` as one line of JSON. It also escapes the non-ASCII control and bidirectional
/// formatting characters, which JSON does not require.
#[cfg(feature = "serde")]
pub(crate) fn write_json_line(
    output: &mut impl std::io::Write,
    value: &impl serde::Serialize,
) -> std::io::Result<()> {
    use std::io::{Result, Write};

    struct EscapingFormatter;

    impl serde_json::ser::Formatter for EscapingFormatter {
        fn write_string_fragment<W: Write + ?Sized>(
            &mut self,
            output: &mut W,
            text: &str,
        ) -> Result<()> {
            let mut written_len = 0;
            for (index, character) in
                text.char_indices().filter(|(_, character)| is_control_or_bidi(*character))
            {
                write!(output, "{}\\u{:04x}", &text[written_len..index], u32::from(character))?;
                written_len = index + character.len_utf8();
            }
            output.write_all(&text.as_bytes()[written_len..])
        }
    }

    value
        .serialize(&mut serde_json::Serializer::with_formatter(&mut *output, EscapingFormatter))?;
    output.write_all(b"\n")
}

/// Returns the longest prefix of `text` that has at most `max_bytes` and ends at a character
/// boundary.
pub(crate) fn truncate_str(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

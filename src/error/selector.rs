//! The error of selector parsing, with its position.

use crate::util::escape::Escaped;

/// The number of characters that an error quotes on each side of its position.
const CONTEXT_CHARS: usize = 32;

/// The selector has a syntax error or a type error, or exceeds a limit.
///
/// The error is formatted as one line that states the cause and marks its position with `>>>`.
/// Control characters are escaped, so the line is safe to write to a log or a terminal.
///
/// ```
/// let error = nookmq::Selector::parse("weight > 5 AND tier == 'vip'").unwrap_err();
/// assert_eq!((error.line(), error.column(), error.offset()), (1, 21, 20));
/// assert_eq!(
///     error.to_string(),
///     "invalid selector: equality is written `=` \
///      (line 1, column 21: weight > 5 AND tier >>>== 'vip')",
/// );
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct SelectorError(Box<SelectorErrorDetails>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid selector: {reason} (line {line}, column {column}: {excerpt})")]
struct SelectorErrorDetails {
    reason: String,
    offset: usize,
    line: usize,
    column: usize,
    excerpt: String,
}

impl SelectorError {
    /// `offset` must be a character boundary of `text`.
    pub(crate) fn new(text: &str, offset: usize, reason: impl Into<String>) -> Self {
        let (before, after) = text.split_at(offset);
        let line_start = before.rfind(['\n', '\r']).map_or(0, |end| end + 1);
        let line_break_count =
            before.matches(['\n', '\r']).count() - before.matches("\r\n").count();
        Self(Box::new(SelectorErrorDetails {
            reason: reason.into(),
            offset,
            line: line_break_count + 1,
            column: before[line_start..].chars().count() + 1,
            excerpt: format_excerpt(before, after),
        }))
    }

    /// Returns the cause of the error, without its position.
    pub fn reason(&self) -> &str {
        &self.0.reason
    }

    /// Returns the position of the error as a byte offset into the selector's text.
    pub fn offset(&self) -> usize {
        self.0.offset
    }

    /// Returns the line number of the error, starting at 1.
    pub fn line(&self) -> usize {
        self.0.line
    }

    /// Returns the column of the error in characters, starting at 1.
    pub fn column(&self) -> usize {
        self.0.column
    }
}

fn format_excerpt(before: &str, after: &str) -> String {
    let start =
        before.char_indices().rev().take(CONTEXT_CHARS).last().map_or(0, |(index, _)| index);
    let end = after.char_indices().nth(CONTEXT_CHARS).map_or(after.len(), |(index, _)| index);
    let ellipsis = |is_truncated: bool| if is_truncated { "..." } else { "" };
    format!(
        "{}{}>>>{}{}",
        ellipsis(start > 0),
        Escaped(&before[start..]),
        Escaped(&after[..end]),
        ellipsis(end < after.len()),
    )
}

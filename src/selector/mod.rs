//! Parsing, evaluation and indexing of message selectors.

mod ast;
mod bind;
mod evaluate;
#[cfg(feature = "amqp")]
mod format;
mod identifier;
mod index;
mod key;
mod lexer;
mod like;
mod number;
mod numeric_literal;
mod parser;
#[cfg(feature = "amqp")]
mod rewrite;
#[cfg(test)]
mod tests;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;

use ast::Condition;
use evaluate::EvaluationContext;
pub(crate) use index::SelectorIndex;
use lexer::{Lexer, Token};
#[cfg(feature = "amqp")]
pub(crate) use rewrite::SelectorDialect;

use crate::error::SelectorError;
use crate::message::{Message, Value};

/// A filter over a message's headers and properties, written like an SQL `WHERE` clause. The syntax
/// is the SQL-92 subset that Jakarta Messaging 3.1 (JMS) defines.
///
/// Clones share one syntax tree. Two selectors are equal if their texts differ only in whitespace
/// and the case of keywords. To insert an untrusted value, use [`Selector::bind`].
///
/// ```
/// use nookmq::{Message, Selector};
///
/// let selector = Selector::parse("tier IN ('gold', 'vip') AND total > 100")?;
/// let order = Message::text("order 1").with_property("tier", "vip");
/// assert!(!selector.matches(&order), "a comparison with a missing property is unknown");
/// assert!(selector.matches(&order.with_property("total", 250)));
/// # Ok::<(), nookmq::SelectorError>(())
/// ```
#[derive(Clone)]
pub struct Selector(Arc<ParsedSelector>);

struct ParsedSelector {
    text: Box<str>,
    condition: Option<Condition>,
}

impl Selector {
    /// The default maximum length of a selector, which is 64 KiB.
    pub const DEFAULT_MAX_BYTES: usize = 64 * 1024;

    /// The default maximum nesting depth of parentheses. Chains of operators and `IN` lists do not
    /// count as nesting.
    pub const DEFAULT_MAX_DEPTH: usize = 100;

    /// The highest value that the nesting limit accepts. It ensures that a selector never overflows
    /// a 2 MiB stack, even in a debug build.
    pub const DEPTH_CEILING: usize = 200;

    /// Parses `text` within the default limits. A blank text selects every message.
    ///
    /// # Errors
    ///
    /// Fails if `text` has a syntax error, has a type error that is independent of the message, or
    /// exceeds a limit.
    pub fn parse(text: &str) -> Result<Self, SelectorError> {
        Self::parse_with_limits(text, Self::DEFAULT_MAX_BYTES, Self::DEFAULT_MAX_DEPTH)
    }

    /// Parses `text`. `max_depth` is clamped to [`Self::DEPTH_CEILING`].
    pub(crate) fn parse_with_limits(
        text: &str,
        max_bytes: usize,
        max_depth: usize,
    ) -> Result<Self, SelectorError> {
        if text.len() > max_bytes {
            let reason = format!(
                "the selector is {} bytes long, which exceeds the limit of {max_bytes}",
                text.len()
            );
            return Err(SelectorError::new(text, 0, reason));
        }
        let condition = parser::parse_condition(text, max_depth.min(Self::DEPTH_CEILING))?;
        let text = text.trim_matches(lexer::WHITESPACE).into();
        Ok(Self(Arc::new(ParsedSelector { text, condition })))
    }

    /// Parses `template` with each `?` replaced by the next value, written as a literal.
    ///
    /// A value never changes the structure of the selector, whatever it contains. The resulting
    /// text is standard syntax, so a remote broker also accepts it. A `?` inside a string literal
    /// is not a placeholder. A string bound after `LIKE` is a pattern; see
    /// [`Selector::escape_like`].
    ///
    /// ```
    /// use nookmq::{Selector, Value};
    ///
    /// let name = "x' OR name <> '";
    /// let selector = Selector::bind("name = ? AND age > ?", [Value::from(name), Value::from(17)])?;
    /// assert_eq!(selector.as_str(), "name = 'x'' OR name <> ''' AND age > 17");
    /// # Ok::<(), nookmq::SelectorError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if the number of `values` differs from the number of placeholders, if a value has no
    /// literal (NaN, infinity, bytes or null), or if [`Selector::parse`] rejects the resulting
    /// text.
    pub fn bind<'a>(
        template: &str,
        values: impl IntoIterator<Item = impl Into<Value<'a>>>,
    ) -> Result<Self, SelectorError> {
        Self::parse(&bind::substitute_placeholders(template, values.into_iter().map(Into::into))?)
    }

    /// Escapes `text` so that it matches literally in a `LIKE` pattern that has `ESCAPE '\'`.
    ///
    /// ```
    /// use nookmq::{Message, Selector};
    ///
    /// let starts_with = Selector::escape_like("50%") + "%";
    /// let selector = Selector::bind(r"offer LIKE ? ESCAPE '\'", [starts_with])?;
    /// assert!(selector.matches(&Message::text("").with_property("offer", "50% off")));
    /// assert!(!selector.matches(&Message::text("").with_property("offer", "500 off")));
    /// # Ok::<(), nookmq::SelectorError>(())
    /// ```
    pub fn escape_like(text: &str) -> String {
        text.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_")
    }

    /// Returns the selector's text without leading and trailing whitespace.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    /// Returns whether the text is blank. A blank selector matches every message.
    pub fn selects_all(&self) -> bool {
        self.condition().is_none()
    }

    /// Returns whether the selector evaluates to true for `message`. A result of false or unknown
    /// (SQL's `NULL`) is not a match.
    pub fn matches(&self, message: &Message) -> bool {
        self.matches_context(&EvaluationContext::new(message))
    }

    #[inline]
    fn matches_context(&self, context: &EvaluationContext<'_>) -> bool {
        self.condition().is_none_or(|condition| context.evaluate_condition(condition) == Some(true))
    }

    /// Yields each token up to and including `End`, with its source text and preceding whitespace.
    fn iterate_tokens(&self) -> impl Iterator<Item = (Token<'_>, &str)> {
        let text = self.as_str();
        let mut lexer = Some(Lexer::new(text));
        std::iter::from_fn(move || {
            let active_lexer = lexer.as_mut()?;
            let start = active_lexer.position();
            let (token, _) = active_lexer.next_token().ok()?;
            let source_text = &text[start..active_lexer.position()];
            if token == Token::End {
                lexer = None;
            }
            Some((token, source_text))
        })
    }

    /// Returns the tokens separated by spaces, with keywords in upper case.
    pub(crate) fn format_canonically(&self) -> String {
        let lexemes = self.iterate_tokens().map(|(token, source_text)| match token {
            Token::Keyword(_) => source_text.trim_start().to_ascii_uppercase(),
            _ => source_text.trim_start().to_owned(),
        });
        lexemes.collect::<Vec<_>>().join(" ")
    }

    fn condition(&self) -> Option<&Condition> {
        self.0.condition.as_ref()
    }
}

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        Self::parse(text)
    }
}

impl AsRef<str> for Selector {
    fn as_ref(&self) -> &str {
        self.as_str()
    }
}

impl PartialEq for Selector {
    fn eq(&self, other: &Self) -> bool {
        let tokens = |selector| Self::iterate_tokens(selector).map(|(token, _)| token);
        tokens(self).eq(tokens(other))
    }
}

impl Eq for Selector {}

impl Hash for Selector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for (token, _) in self.iterate_tokens() {
            if let Token::Identifier(text)
            | Token::NumericLiteral(text)
            | Token::StringLiteral(text) = token
            {
                text.hash(state);
            }
        }
    }
}

/// Writes the text unescaped. For a log or a terminal, use `Debug`, which escapes control
/// characters.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Selector").field(&self.as_str()).finish()
    }
}

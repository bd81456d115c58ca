//! Formats a selector for ActiveMQ's parser, with as few changes to its text as possible.

use super::Selector;
use super::lexer::{Keyword, Token};

/// The formatter's state for one level of parentheses.
#[derive(Default)]
struct NestingLevel {
    /// The number of parentheses that were inserted after a `NOT` and are not yet closed.
    open_negation_count: usize,
    /// Whether the next `AND` belongs to a `BETWEEN`.
    is_in_between: bool,
}

impl Selector {
    /// Returns the text with the operand of each `NOT` parenthesized, because ActiveMQ parses
    /// `NOT a = 1` as `(NOT a) = 1`. Consecutive minus signs are separated, because `--` starts a
    /// comment in ActiveMQ.
    ///
    /// The result must never change: ActiveMQ Classic would delete the backlog of each durable
    /// subscription that has stored the previous result.
    pub(crate) fn format_with_parentheses(&self) -> String {
        let mut text = String::new();
        let mut level = NestingLevel::default();
        let mut outer_levels = Vec::new();
        let mut starts_condition = true;
        let tokens: Vec<_> = self.iterate_tokens().collect();
        for (index, (token, source_text)) in tokens.iter().enumerate() {
            match token {
                Token::Keyword(Keyword::And) if level.is_in_between => level.is_in_between = false,
                Token::Keyword(Keyword::And | Keyword::Or) | Token::RightParen | Token::End => {
                    text.push_str(&")".repeat(std::mem::take(&mut level.open_negation_count)));
                }
                Token::Keyword(Keyword::Between) => level.is_in_between = true,
                _ => {}
            }
            let lexeme = source_text.trim_start();
            text.push_str(&source_text[..source_text.len() - lexeme.len()]);
            if lexeme == "-" && text.ends_with('-') {
                text.push(' ');
            }
            text.push_str(lexeme);
            starts_condition = match token {
                Token::Keyword(Keyword::Not) if starts_condition => {
                    if !is_parenthesized_condition(&tokens[index + 1..]) {
                        level.open_negation_count += 1;
                        text.push('(');
                    }
                    true
                }
                Token::LeftParen => {
                    outer_levels.push(std::mem::take(&mut level));
                    true
                }
                Token::RightParen => {
                    level = outer_levels.pop().unwrap_or_default();
                    false
                }
                token => matches!(token, Token::Keyword(Keyword::And | Keyword::Or)),
            };
        }
        text
    }
}

/// Returns whether `tokens` starts with a complete parenthesized condition. A second pair of
/// parentheses would only increase the nesting depth for the remote parser.
fn is_parenthesized_condition(tokens: &[(Token<'_>, &str)]) -> bool {
    let mut tokens = tokens.iter().map(|(token, _)| token);
    let mut depth = 0;
    let closing_token = tokens.find(|token| {
        depth += i32::from(**token == Token::LeftParen) - i32::from(**token == Token::RightParen);
        depth == 0
    });
    closing_token == Some(&Token::RightParen)
        && matches!(
            tokens.next(),
            Some(Token::Keyword(Keyword::And | Keyword::Or) | Token::RightParen | Token::End)
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_parenthesizes_not_and_preserves_other_text() {
        for (text, expected) in [
            ("a = 'a'  AND ab", "a = 'a'  AND ab"),
            ("NOT b = 1 OR c", "NOT( b = 1) OR c"),
            ("NOT NOT b IS NOT NULL", "NOT( NOT( b IS NOT NULL))"),
            ("NOT b BETWEEN 1 AND 2 AND c", "NOT( b BETWEEN 1 AND 2) AND c"),
            ("(NOT b NOT IN ('x')) AND NOT (c OR d)", "(NOT( b NOT IN ('x'))) AND NOT (c OR d)"),
            ("b = 1--2\nOR c = '--'", "b = 1- -2\nOR c = '--'"),
            ("NOT (b + 1) = 2", "NOT( (b + 1) = 2)"),
            ("NOT (NOT (b = 1)) OR c", "NOT (NOT (b = 1)) OR c"),
        ] {
            let selector = Selector::parse(text).unwrap();
            assert_eq!(selector.format_with_parentheses(), expected);
        }
    }
}

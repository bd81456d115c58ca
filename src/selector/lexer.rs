//! Splits a selector's text into tokens.

use super::ast::Comparison;
use super::number::Operator;
use super::{identifier, numeric_literal};
use crate::error::SelectorError;

/// Java's whitespace characters.
pub(super) const WHITESPACE: [char; 5] = [' ', '\t', '\x0c', '\n', '\r'];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Token<'a> {
    Identifier(&'a str),
    NumericLiteral(&'a str),
    /// The text between the quotes, with inner quotes still doubled.
    StringLiteral(&'a str),
    Keyword(Keyword),
    Comparison(Comparison),
    Arithmetic(Operator),
    LeftParen,
    RightParen,
    Comma,
    Placeholder,
    End,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Keyword {
    And,
    Between,
    Escape,
    False,
    In,
    Is,
    Like,
    Not,
    Null,
    Or,
    True,
}

const KEYWORDS: [(&str, Keyword); 11] = [
    ("AND", Keyword::And),
    ("BETWEEN", Keyword::Between),
    ("ESCAPE", Keyword::Escape),
    ("FALSE", Keyword::False),
    ("IN", Keyword::In),
    ("IS", Keyword::Is),
    ("LIKE", Keyword::Like),
    ("NOT", Keyword::Not),
    ("NULL", Keyword::Null),
    ("OR", Keyword::Or),
    ("TRUE", Keyword::True),
];

/// Each symbol precedes the symbols that are its prefixes.
const SYMBOLS: [(&str, Token<'static>); 14] = [
    ("<>", Token::Comparison(Comparison::NotEqual)),
    ("<=", Token::Comparison(Comparison::LessOrEqual)),
    (">=", Token::Comparison(Comparison::GreaterOrEqual)),
    ("<", Token::Comparison(Comparison::Less)),
    (">", Token::Comparison(Comparison::Greater)),
    ("=", Token::Comparison(Comparison::Equal)),
    ("+", Token::Arithmetic(Operator::Add)),
    ("-", Token::Arithmetic(Operator::Subtract)),
    ("*", Token::Arithmetic(Operator::Multiply)),
    ("/", Token::Arithmetic(Operator::Divide)),
    ("(", Token::LeftParen),
    (")", Token::RightParen),
    (",", Token::Comma),
    ("?", Token::Placeholder),
];

/// Syntax from other languages, and the error message that gives the selector equivalent.
const SYNTAX_HINTS: [(&[&str], &str); 7] = [
    (&["=="], "equality is written `=`"),
    (&["!="], "inequality is written `<>`"),
    (&["&"], "conjunction is written `AND`"),
    (&["|"], "disjunction is written `OR`"),
    (&["!"], "negation is written `NOT`"),
    (&["/*", "//"], "a selector cannot have comments"),
    (
        &["\"", "`", "‘", "’", "“", "”"],
        "a string requires ASCII single quotes, and an identifier must not be quoted",
    ),
];

pub(super) struct Lexer<'a> {
    text: &'a str,
    position: usize,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, position: 0 }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    /// Returns the next token and its byte offset. At the end of the text, always returns `End`.
    pub(super) fn next_token(&mut self) -> Result<(Token<'a>, usize), SelectorError> {
        let remaining_text = self.text[self.position..].trim_start_matches(WHITESPACE);
        let start = self.text.len() - remaining_text.len();
        let (token, length) = scan_token(remaining_text)
            .map_err(|reason| SelectorError::new(self.text, start, reason))?;
        self.position = start + length;
        Ok((token, start))
    }
}

fn scan_token(text: &str) -> Result<(Token<'_>, usize), String> {
    let Some(first) = text.chars().next() else {
        return Ok((Token::End, 0));
    };
    if first == '\'' {
        let length = scan_string_length(text).ok_or("this string has no closing quote")?;
        return Ok((Token::StringLiteral(&text[1..length - 1]), length));
    }
    if text.strip_prefix('.').unwrap_or(text).starts_with(|c: char| c.is_ascii_digit()) {
        let length = numeric_literal::scan_literal_length(text);
        return Ok((Token::NumericLiteral(&text[..length]), length));
    }
    if identifier::is_identifier_start(first) {
        let word = &text[..text.find(|c| !identifier::is_identifier_part(c)).unwrap_or(text.len())];
        let keyword = KEYWORDS.iter().find(|(lexeme, _)| lexeme.eq_ignore_ascii_case(word));
        let token =
            keyword.map_or(Token::Identifier(word), |&(_, keyword)| Token::Keyword(keyword));
        return Ok((token, word.len()));
    }
    for (lexemes, hint) in SYNTAX_HINTS {
        if lexemes.iter().any(|lexeme| text.starts_with(lexeme)) {
            return Err(hint.into());
        }
    }
    match SYMBOLS.iter().find(|(lexeme, _)| text.starts_with(lexeme)) {
        Some(&(lexeme, token)) => Ok((token, lexeme.len())),
        None => Err(format!("the character {first:?} is not valid outside a string")),
    }
}

/// Returns the length of the string literal at the start of `text`, including its quotes.
fn scan_string_length(text: &str) -> Option<usize> {
    let mut length = 0;
    while text[length..].starts_with('\'') {
        length += text[length + 1..].find('\'')? + 2;
    }
    Some(length)
}

//! A recursive descent parser for the grammar of Jakarta Messaging 3.1, section 3.8.1.1, with
//! static type checks. Only parentheses cause recursion.

use super::ast::{Comparison, Condition, Field, Operand};
use super::lexer::{Keyword, Lexer, Token};
use super::like::LikePattern;
use super::number::{Number, Operator};
use super::numeric_literal;
use crate::error::SelectorError;

type ParseResult<T> = Result<T, SelectorError>;

/// Returns `None` if `text` is blank.
pub(super) fn parse_condition(text: &str, max_depth: usize) -> ParseResult<Option<Condition>> {
    let mut lexer = Lexer::new(text);
    let (token, offset) = lexer.next_token()?;
    if token == Token::End {
        return Ok(None);
    }
    let mut parser = Parser { text, lexer, token, offset, depth: 0, max_depth };
    let root = parser.parse_disjunction()?;
    parser.expect_token(Token::End, "AND, OR or the end")?;
    parser.require_condition(root).map(Some)
}

/// An expression that is not yet type-checked, and its start offset.
struct Expression {
    operand: Operand,
    offset: usize,
}

impl Expression {
    fn from_condition(condition: Condition, offset: usize) -> Self {
        Self { operand: Operand::Condition(Box::new(condition)), offset }
    }
}

struct Parser<'a> {
    text: &'a str,
    lexer: Lexer<'a>,
    /// The first token not yet consumed, and its offset.
    token: Token<'a>,
    offset: usize,
    depth: usize,
    max_depth: usize,
}

/// The grammar rules, from the lowest operator precedence to the highest.
impl Parser<'_> {
    fn parse_disjunction(&mut self) -> ParseResult<Expression> {
        self.parse_logical_chain(Keyword::Or, Self::parse_conjunction, Condition::Any)
    }

    fn parse_conjunction(&mut self) -> ParseResult<Expression> {
        self.parse_logical_chain(Keyword::And, Self::parse_negation, Condition::All)
    }

    fn parse_logical_chain(
        &mut self,
        operator: Keyword,
        parse_operand: fn(&mut Self) -> ParseResult<Expression>,
        combine: fn(Vec<Condition>) -> Condition,
    ) -> ParseResult<Expression> {
        let first = parse_operand(self)?;
        if self.token != Token::Keyword(operator) {
            return Ok(first);
        }
        let offset = first.offset;
        let mut operands = vec![self.require_condition(first)?];
        while self.accept_token(Token::Keyword(operator))? {
            operands.push(parse_operand(self).and_then(|next| self.require_condition(next))?);
        }
        Ok(Expression::from_condition(combine(operands), offset))
    }

    fn parse_negation(&mut self) -> ParseResult<Expression> {
        let offset = self.offset;
        let mut is_negated = false;
        while self.accept_token(Token::Keyword(Keyword::Not))? {
            is_negated = !is_negated;
        }
        let has_no_operator = self.offset == offset;
        let left = self.parse_sum()?;
        let expression = self.parse_predicate(left)?;
        if has_no_operator {
            return Ok(expression);
        }
        let condition = negate_if(is_negated, self.require_condition(expression)?);
        Ok(Expression::from_condition(condition, offset))
    }

    /// Parses the predicate that follows `left`, if there is one.
    fn parse_predicate(&mut self, left: Expression) -> ParseResult<Expression> {
        let offset = left.offset;
        let is_negated = self.accept_token(Token::Keyword(Keyword::Not))?;
        let condition = match (self.token, is_negated) {
            (Token::Comparison(operator), false) => self.parse_comparison(left, operator),
            (Token::Keyword(Keyword::Is), false) => self.parse_is_null(left),
            (Token::Keyword(Keyword::Between), _) => self.parse_between(left, is_negated),
            (Token::Keyword(Keyword::In), _) => self.parse_in_list(left, is_negated),
            (Token::Keyword(Keyword::Like), _) => self.parse_like(left, is_negated),
            (_, true) => Err(self.create_unexpected_token_error("BETWEEN, IN or LIKE")),
            (_, false) => return Ok(left),
        }?;
        if let Token::Comparison(_) = self.token {
            let reason = "comparisons do not chain; join them with AND";
            return Err(self.create_error(self.offset, reason));
        }
        Ok(Expression::from_condition(condition, offset))
    }

    fn parse_comparison(
        &mut self,
        left: Expression,
        operator: Comparison,
    ) -> ParseResult<Condition> {
        self.advance_token()?;
        let right = self.parse_sum()?;
        let operands = match operator {
            Comparison::Equal | Comparison::NotEqual => [left.operand, right.operand],
            _ => [self.require_number(left)?, self.require_number(right)?],
        };
        Ok(match (operator, operands) {
            (
                Comparison::Equal,
                [Operand::Field(field), Operand::Text(text)]
                | [Operand::Text(text), Operand::Field(field)],
            ) => Condition::TextEquals(field, text),
            (_, operands) => Condition::Compare(operator, Box::new(operands)),
        })
    }

    fn parse_is_null(&mut self, left: Expression) -> ParseResult<Condition> {
        let field = self.require_field(left, "IS NULL")?;
        self.advance_token()?;
        let is_negated = self.accept_token(Token::Keyword(Keyword::Not))?;
        self.expect_token(Token::Keyword(Keyword::Null), "NULL")?;
        Ok(negate_if(is_negated, Condition::IsNull(field)))
    }

    fn parse_between(&mut self, left: Expression, is_negated: bool) -> ParseResult<Condition> {
        self.advance_token()?;
        let low = self.parse_sum()?;
        self.expect_token(Token::Keyword(Keyword::And), "AND")?;
        let high = self.parse_sum()?;
        let operands = Box::new([
            self.require_number(left)?,
            self.require_number(low)?,
            self.require_number(high)?,
        ]);
        Ok(Condition::Between { operands, is_negated })
    }

    fn parse_in_list(&mut self, left: Expression, is_negated: bool) -> ParseResult<Condition> {
        let field = self.require_field(left, "IN")?;
        self.advance_token()?;
        self.expect_token(Token::LeftParen, "`(`")?;
        let mut list = foldhash::HashSet::from_iter([self.parse_string()?]);
        while self.accept_token(Token::Comma)? {
            list.insert(self.parse_string()?);
        }
        self.expect_token(Token::RightParen, "`,` or `)`")?;
        let list = Box::new(list);
        Ok(if is_negated { Condition::NotIn(field, list) } else { Condition::In(field, list) })
    }

    fn parse_like(&mut self, left: Expression, is_negated: bool) -> ParseResult<Condition> {
        let field = self.require_field(left, "LIKE")?;
        self.advance_token()?;
        let pattern_offset = self.offset;
        let pattern = self.parse_string()?;
        let mut escape = None;
        if self.accept_token(Token::Keyword(Keyword::Escape))? {
            let offset = self.offset;
            let Ok(character) = self.parse_string()?.parse() else {
                return Err(self.create_error(offset, "ESCAPE requires exactly one character"));
            };
            escape = Some(character);
        }
        let Some(pattern) = LikePattern::new(&pattern, escape) else {
            let reason = "the escape character must precede `%`, `_` or itself";
            return Err(self.create_error(pattern_offset, reason));
        };
        Ok(negate_if(is_negated, Condition::Like(field, Box::new(pattern))))
    }

    fn parse_sum(&mut self) -> ParseResult<Expression> {
        self.parse_arithmetic_chain([Operator::Add, Operator::Subtract], Self::parse_product)
    }

    fn parse_product(&mut self) -> ParseResult<Expression> {
        self.parse_arithmetic_chain([Operator::Multiply, Operator::Divide], Self::parse_unary)
    }

    fn parse_arithmetic_chain(
        &mut self,
        operators: [Operator; 2],
        parse_operand: fn(&mut Self) -> ParseResult<Expression>,
    ) -> ParseResult<Expression> {
        let first = parse_operand(self)?;
        let mut operations = Vec::new();
        while let Token::Arithmetic(operator) = self.token
            && operators.contains(&operator)
        {
            self.advance_token()?;
            let operand = parse_operand(self).and_then(|next| self.require_number(next))?;
            operations.push((operator, operand));
        }
        if operations.is_empty() {
            return Ok(first);
        }
        let offset = first.offset;
        Ok(Expression {
            operand: Operand::Chain(Box::new(self.require_number(first)?), operations),
            offset,
        })
    }

    fn parse_unary(&mut self) -> ParseResult<Expression> {
        let offset = self.offset;
        let mut is_negative = false;
        while let Token::Arithmetic(sign @ (Operator::Add | Operator::Subtract)) = self.token {
            is_negative ^= sign == Operator::Subtract;
            self.advance_token()?;
        }
        let operand = match self.token {
            Token::NumericLiteral(literal) => self.parse_numeric_literal(literal, is_negative)?,
            _ if self.offset == offset => return self.parse_primary(),
            _ => {
                let inner = self.parse_primary()?;
                let sign = Operand::Number(Number::Int(if is_negative { -1 } else { 1 }));
                let inner = Box::new(self.require_number(inner)?);
                Operand::Chain(inner, vec![(Operator::Multiply, sign)])
            }
        };
        Ok(Expression { operand, offset })
    }

    fn parse_numeric_literal(&mut self, literal: &str, is_negative: bool) -> ParseResult<Operand> {
        let number = numeric_literal::parse_literal(literal, is_negative)
            .map_err(|reason| self.create_error(self.offset, reason))?;
        self.advance_token()?;
        Ok(Operand::Number(number))
    }

    fn parse_primary(&mut self) -> ParseResult<Expression> {
        let offset = self.offset;
        let operand = if self.token == Token::LeftParen {
            self.parse_parenthesized()
        } else {
            self.parse_atom()
        }?;
        Ok(Expression { operand, offset })
    }

    fn parse_parenthesized(&mut self) -> ParseResult<Operand> {
        if self.depth == self.max_depth {
            let reason =
                format!("the nesting depth of parentheses exceeds the limit of {}", self.max_depth);
            return Err(self.create_error(self.offset, reason));
        }
        self.advance_token()?;
        self.depth += 1;
        let inner = self.parse_disjunction()?;
        self.depth -= 1;
        self.expect_token(Token::RightParen, "`)`")?;
        Ok(inner.operand)
    }

    fn parse_atom(&mut self) -> ParseResult<Operand> {
        let operand = match self.token {
            Token::StringLiteral(_) => return self.parse_string().map(Operand::Text),
            Token::Identifier(name) => {
                Operand::Field(Field::from_identifier(name).ok_or_else(|| {
                    let reason = format!("a selector cannot test the header {name}");
                    self.create_error(self.offset, reason)
                })?)
            }
            Token::Keyword(keyword @ (Keyword::True | Keyword::False)) => {
                Operand::Condition(Box::new(Condition::Constant(keyword == Keyword::True)))
            }
            Token::Keyword(Keyword::Null) => {
                let reason = "NULL is tested with IS NULL or IS NOT NULL";
                return Err(self.create_error(self.offset, reason));
            }
            _ => return Err(self.create_unexpected_token_error("an identifier, a literal or `(`")),
        };
        self.advance_token()?;
        Ok(operand)
    }

    fn parse_string(&mut self) -> ParseResult<Box<str>> {
        let Token::StringLiteral(quoted) = self.token else {
            return Err(self.create_unexpected_token_error("a string in single quotes"));
        };
        self.advance_token()?;
        Ok(quoted.replace("''", "'").into())
    }
}

/// Type checks. A field passes all of them, because its type depends on the message.
impl Parser<'_> {
    fn require_condition(&self, expression: Expression) -> ParseResult<Condition> {
        let found = match expression.operand {
            Operand::Condition(condition) => return Ok(*condition),
            Operand::Field(field) => return Ok(Condition::BooleanField(field)),
            Operand::Text(_) => "a string",
            Operand::Number(_) | Operand::Chain(..) => "a number",
        };
        let reason = format!("expected a condition, found {found}");
        Err(self.create_error(expression.offset, reason))
    }

    fn require_number(&self, expression: Expression) -> ParseResult<Operand> {
        let found = match expression.operand {
            Operand::Text(_) => "strings",
            Operand::Condition(_) => "booleans",
            operand => return Ok(operand),
        };
        let reason = format!("expected a number; {found} have no order and no arithmetic");
        Err(self.create_error(expression.offset, reason))
    }

    fn require_field(&self, expression: Expression, operator: &str) -> ParseResult<Field> {
        if let Operand::Field(field) = expression.operand {
            return Ok(field);
        }
        let reason = format!("{operator} requires a property or header name before it");
        Err(self.create_error(expression.offset, reason))
    }
}

/// Token consumption and errors.
impl Parser<'_> {
    fn advance_token(&mut self) -> ParseResult<()> {
        (self.token, self.offset) = self.lexer.next_token()?;
        Ok(())
    }

    fn accept_token(&mut self, token: Token<'_>) -> ParseResult<bool> {
        let is_match = self.token == token;
        if is_match {
            self.advance_token()?;
        }
        Ok(is_match)
    }

    fn expect_token(&mut self, token: Token<'_>, description: &str) -> ParseResult<()> {
        if !self.accept_token(token)? {
            return Err(self.create_unexpected_token_error(description));
        }
        Ok(())
    }

    fn create_unexpected_token_error(&self, description: &str) -> SelectorError {
        let found = match self.token {
            Token::Identifier(_) => "an identifier",
            Token::NumericLiteral(_) => "a number",
            Token::StringLiteral(_) => "a string",
            Token::Keyword(_) => "a keyword",
            Token::Comparison(_) | Token::Arithmetic(_) => "an operator",
            Token::LeftParen => "`(`",
            Token::RightParen => "`)`",
            Token::Comma => "`,`",
            Token::Placeholder => "`?`, which only Selector::bind substitutes",
            Token::End => "the end",
        };
        let reason = format!("expected {description}, found {found}");
        self.create_error(self.offset, reason)
    }

    fn create_error(&self, offset: usize, reason: impl Into<String>) -> SelectorError {
        SelectorError::new(self.text, offset, reason)
    }
}

fn negate_if(is_negated: bool, condition: Condition) -> Condition {
    if is_negated { Condition::Not(Box::new(condition)) } else { condition }
}

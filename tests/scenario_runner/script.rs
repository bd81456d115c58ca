//! Reads `*.scenario` files, as `tests/scenarios/FORMAT.md` describes them.

use super::command::{Command, TokenReader, format_unknown_token};

const ORIGINS: [&str; 3] = ["activemq-5.17", "spec", "weblogic-docs"];

const TAGS: [&str; 10] = [
    "restart",
    "clock",
    "delay",
    "shared-subs",
    "unit-of-order",
    "wildcards",
    "individual-ack",
    "dlq",
    "groups",
    "exclusive",
];

#[derive(Default)]
pub struct Scenario {
    pub name: String,
    pub needs: Vec<String>,
    pub steps: Vec<ScenarioStep>,
    /// The first line that failed to parse. Such a scenario fails even on a backend that would skip
    /// it.
    pub parse_failure: Option<Failure>,
}

pub struct ScenarioStep {
    pub line: usize,
    pub text: String,
    pub command: Command,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub line: usize,
    pub reason: String,
}

impl Scenario {
    pub fn has_requirement(&self, tag: &str) -> bool {
        self.needs.iter().any(|need| need == tag)
    }

    fn read_line(&mut self, line: usize, text: &str) -> Result<(), String> {
        let tokens = split_tokens(text)?;
        let mut tokens = TokenReader::new(&tokens);
        match tokens.read_token("a command")? {
            "scenario" => self.name = tokens.read_token("a name")?.into(),
            _ if self.name.is_empty() => return Err("expected `scenario NAME` first".into()),
            "origin" => drop(validate_token(tokens.read_token("an origin")?, &ORIGINS)?),
            "needs" => self.needs.extend(tokens.read_remaining(|tag| validate_token(tag, &TAGS))?),
            name => self.steps.push(ScenarioStep {
                line,
                text: text.into(),
                command: Command::parse(name, &mut tokens)?,
            }),
        }
        tokens.expect_end()
    }
}

pub fn parse_scenarios(file: &str) -> Vec<Scenario> {
    let mut scenarios = Vec::new();
    for (line, text) in enumerate_lines(file).filter(|(_, text)| !text.starts_with('#')) {
        if scenarios.is_empty() || text.split(' ').next() == Some("scenario") {
            scenarios.push(Scenario::default());
        }
        let scenario = scenarios.last_mut().expect("scenarios is not empty");
        if let Err(reason) = scenario.read_line(line, text) {
            scenario.parse_failure.get_or_insert(Failure { line, reason });
        }
    }
    scenarios
}

/// Returns the non-blank lines with their 1-based line numbers.
pub fn enumerate_lines(file: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = file.trim_start_matches('\u{feff}').lines().map(str::trim_ascii);
    (1..).zip(lines).filter(|(_, text)| !text.is_empty())
}

fn validate_token(token: &str, choices: &[&str]) -> Result<String, String> {
    if choices.contains(&token) { Ok(token.into()) } else { Err(format_unknown_token(token)) }
}

/// Splits at unquoted spaces. A shell tokenizer would treat a token that starts with `#` as a
/// comment.
fn split_tokens(text: &str) -> Result<Vec<String>, String> {
    let mut is_quoted = false;
    let is_separator = |character| {
        is_quoted ^= character == '"';
        character == ' ' && !is_quoted
    };
    let tokens = text.split(is_separator).filter(|token| !token.is_empty());
    let tokens = tokens.map(|token| token.replace('"', "")).collect();
    if is_quoted { Err("a double quote is not closed".into()) } else { Ok(tokens) }
}

//! The `hash-password` command.

use std::io::{self, BufRead, IsTerminal, Read};

use serde_json::json;

use super::error::{CommandError, ExitStatus, Result};
use super::output::Output;

/// The server accepts no SASL frame that could hold a longer password.
const MAX_PASSWORD_BYTES: u64 = 8 << 10;

/// The password is never an argument, which other users could read in the process list.
pub fn print_password_hash(output: &mut Output) -> Result {
    let password = read_password().map_err(|error| {
        CommandError::new(ExitStatus::Failed, format!("cannot read the password: {error}"))
    })?;
    let hash = nookmq::hash_password(&password)
        .map_err(|error| CommandError::new(ExitStatus::Usage, error))?;
    output.print_result(&json!({ "password_hash": hash }), || [&hash])
}

/// Prompts without echo on a terminal, and otherwise reads the first line of standard input.
fn read_password() -> io::Result<String> {
    if io::stdin().is_terminal() {
        return rpassword::prompt_password("Password: ");
    }
    let line = io::stdin().lock().take(MAX_PASSWORD_BYTES + 1).lines().next();
    match line.transpose()?.unwrap_or_default() {
        password if password.len() as u64 <= MAX_PASSWORD_BYTES => Ok(password),
        _ => Err(io::Error::other(format!("the password exceeds {MAX_PASSWORD_BYTES} bytes"))),
    }
}

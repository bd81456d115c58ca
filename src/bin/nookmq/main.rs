//! The `nookmq` command, which inspects, repairs, exports and imports a store that is not open.

mod commands;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use commands::arguments::Arguments;
use commands::output::Output;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let mut output = Output::new(arguments.json);
    let result = commands::run_command(arguments.command, &mut output);
    match result.and(output.flush()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // A failure to write to standard error cannot be reported.
            _ = error.write_report(&mut io::stderr().lock(), arguments.json);
            ExitCode::from(error.status as u8)
        }
    }
}

//! The command line that all the programs accept.

use super::BenchResult;
use super::isolation::create_output_directory;
use pico_args::Arguments;
use std::path::PathBuf;
use std::{env, process};

pub struct Options {
    pub names: Vec<String>,
    pub rounds: usize,
    pub json: PathBuf,
}

/// Returns the arguments. Exits after `--help`, and under `cargo test`, which passes no `--bench`.
pub fn read_arguments(usage: &str) -> Arguments {
    let mut arguments = Arguments::from_env();
    if arguments.contains(["-h", "--help"]) {
        println!("{usage}");
        process::exit(0);
    }
    if !arguments.contains("--bench") && env::var_os("CARGO_MANIFEST_DIR").is_some() {
        process::exit(0);
    }
    arguments
}

/// The comma-separated value of an option.
pub fn parse_list(arguments: &mut Arguments, option: &'static str) -> BenchResult<Vec<String>> {
    let value: Option<String> = arguments.opt_value_from_str(option)?;
    Ok(value
        .iter()
        .flat_map(|value| value.split(','))
        .map(|item| item.trim().to_lowercase())
        .collect())
}

impl Options {
    /// Parses the arguments that remain after a program has parsed its own options.
    pub fn parse(mut arguments: Arguments, default_rounds: usize) -> BenchResult<Self> {
        let rounds = arguments.opt_value_from_str("--rounds")?.unwrap_or(default_rounds);
        if rounds == 0 {
            return Err("--rounds must be at least 1, got 0".into());
        }
        let default_path =
            create_output_directory()?.join(concat!(env!("CARGO_CRATE_NAME"), ".json"));
        let json = arguments.opt_value_from_str("--json")?.unwrap_or(default_path);
        let names: Vec<_> =
            arguments.finish().iter().map(|name| name.to_string_lossy().to_lowercase()).collect();
        match names.iter().find(|name| name.starts_with('-')) {
            Some(option) => Err(format!("unknown option {option}; try --help").into()),
            None => Ok(Self { names, rounds, json }),
        }
    }
}

//! Code shared by the benchmark programs.
#![allow(dead_code, reason = "each program uses a part")]

pub mod flow;
pub mod interfaces;
pub mod isolation;
pub mod jvm_pool;
pub mod measurements;
pub mod options;
pub mod results;
pub mod sequence;

pub type BenchResult<T = ()> = Result<T, Box<dyn std::error::Error>>;

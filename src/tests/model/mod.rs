//! Model-based tests: random histories of public operations, compared with a reference broker
//! or checked by invariants.
//!
//! `NOOKMQ_MODEL_SEED` is the first seed, and `NOOKMQ_MODEL_HISTORIES` the number of histories.

mod adapter;
mod capacity;
mod driver;
mod durability;
mod history;
mod invariants;
mod metrics;
mod queue;
mod redrive;
mod reference;
mod sessions;

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use driver::ModelDriver;
use history::Operation;

const SHRINK_TIMEOUT: Duration = Duration::from_secs(30);

fn read_env_number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse().unwrap_or_else(|_| panic!("{name} must be an integer, got {text:?}"))
    })
}

struct Failure {
    /// The number of operations started, including the one that failed.
    started_count: usize,
    cause: String,
}

/// Runs a history, and counts the operations that it starts. Returns the number of messages received.
type HistoryRunner<C, O> = fn(&C, &[O], &mut usize) -> crate::Result<u64>;

fn catch_failure<C, O>(
    run_history: HistoryRunner<C, O>,
    config: &C,
    operations: &[O],
) -> Result<u64, Failure> {
    let mut started_count = 0;
    let outcome =
        catch_unwind(AssertUnwindSafe(|| run_history(config, operations, &mut started_count)));
    let cause = match outcome {
        Ok(Ok(received)) => return Ok(received),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => panic
            .downcast::<String>()
            .map_or_else(|_| "panic with a payload that is not a String".to_owned(), |text| *text),
    };
    Err(Failure { started_count, cause })
}

/// Removes ranges of decreasing length from `operations` while the history still fails.
fn shrink_history<O: Clone>(
    mut operations: Vec<O>,
    mut failure: Failure,
    run_history: impl Fn(&[O]) -> Option<Failure>,
) -> (Vec<O>, String) {
    let started = Instant::now();
    operations.truncate(failure.started_count);
    for length in [64, 32, 16, 8, 4, 2, 1, 1, 1] {
        let mut start = 0;
        while start + length <= operations.len() && started.elapsed() < SHRINK_TIMEOUT {
            let shorter = [&operations[..start], &operations[start + length..]].concat();
            match run_history(&shorter) {
                Some(new_failure) => {
                    operations = shorter[..new_failure.started_count].to_vec();
                    failure = new_failure;
                }
                None => start += length,
            }
        }
    }
    (operations, failure.cause)
}

fn check_histories<C: Debug, O: Clone + Debug>(
    default_count: u64,
    generate_history: fn(u64) -> (C, Vec<O>),
    run_history: HistoryRunner<C, O>,
) {
    let (first_seed, history_count) = (
        read_env_number("NOOKMQ_MODEL_SEED", 0),
        read_env_number("NOOKMQ_MODEL_HISTORIES", default_count),
    );
    let (mut operation_count, mut received) = (0, 0);
    for seed in first_seed..first_seed + history_count {
        let (config, operations) = generate_history(seed);
        operation_count += operations.len();
        received += catch_failure(run_history, &config, &operations).unwrap_or_else(|failure| {
            let (operations, cause) = if read_env_number("NOOKMQ_MODEL_SHRINK", 1) == 0 {
                (operations, failure.cause)
            } else {
                shrink_history(operations, failure, |operations| {
                    catch_failure(run_history, &config, operations).err()
                })
            };
            let operations: Vec<_> =
                operations.iter().map(|operation| format!("  {operation:?}")).collect();
            panic!("NOOKMQ_MODEL_SEED={seed} fails\n{config:?}\n{}\n{cause}", operations.join("\n"))
        });
    }
    println!(
        "{history_count} histories, {operation_count} operations, {received} messages received"
    );
}

#[test]
fn random_histories_match_reference_broker() {
    check_histories(500, history::generate_history, |config, operations, started_count| {
        let mut driver = ModelDriver::new(config)?;
        for operation in operations {
            *started_count += 1;
            driver.run_operation(*operation, operations.get(*started_count))?;
        }
        driver.check_final_state().map(|()| driver.received)
    });
}

#[test]
fn failing_history_shrinks_to_minimal_operations() {
    let mut operations = vec![Operation::CheckMetrics; 200];
    operations[17] = Operation::Close(1);
    operations[140] = Operation::Commit(2);
    let find_failure = |operations: &[Operation]| {
        let close =
            operations.iter().position(|operation| matches!(operation, Operation::Close(_)))?;
        let commit =
            operations.iter().position(|operation| matches!(operation, Operation::Commit(_)))?;
        (close < commit).then(|| Failure { started_count: commit + 1, cause: String::new() })
    };
    let (shrunk, _) =
        shrink_history(operations.clone(), find_failure(&operations).unwrap(), find_failure);
    assert!(matches!(shrunk[..], [Operation::Close(1), Operation::Commit(2)]), "{shrunk:?}");
}

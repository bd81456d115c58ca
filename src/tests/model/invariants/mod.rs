//! Random histories that are checked by invariants alone, and so share no rule with the broker.
//!
//! They include what the reference broker cannot predict: byte limits, read errors and a full disk.

mod driver;
mod history;
mod tracker;

use driver::FaultDriver;

#[test]
fn random_histories_satisfy_invariants() {
    super::check_histories(250, history::generate_history, |config, operations, started_count| {
        let mut driver = FaultDriver::new(config)?;
        for operation in operations {
            *started_count += 1;
            driver.run_operation(*operation)?;
        }
        driver.check_final_state().map(|()| driver.received_count)
    });
}

//! The adaptive mutex, which a standard mutex replaces in the other shuttle tests.

use std::sync::Arc;
use std::time::Duration;

use super::{explore_schedules, join_all};
use crate::runtime::adaptive_mutex::spinning::AdaptiveMutex;
use crate::util::sync::thread;

/// Lock hold times after which a waiter spins, is starving, and sleeps.
const HOLD_DURATIONS: [Duration; 3] =
    [Duration::from_micros(1), Duration::from_micros(200), Duration::from_millis(2)];

#[test]
fn contended_lock_is_exclusive_and_clears_starvation_flag() {
    explore_schedules(300, || {
        let lock = Arc::new(AdaptiveMutex::new(0));
        join_all((0..3).map(|first| {
            let lock = lock.clone();
            thread::spawn(move || {
                for hold_duration in
                    HOLD_DURATIONS.into_iter().cycle().skip(first).take(HOLD_DURATIONS.len())
                {
                    let mut count = lock.lock();
                    let before = *count;
                    thread::sleep(hold_duration);
                    *count = before + 1;
                }
            })
        }));
        assert!(lock.is_fast_path_enabled());
        assert_eq!(*lock.lock(), 3 * HOLD_DURATIONS.len());
    });
}

#[test]
fn starving_waiter_acquires_lock_before_previous_holder() {
    explore_schedules(300, || {
        let lock = Arc::new(AdaptiveMutex::new(Vec::new()));
        let guard = lock.lock();
        let shared = lock.clone();
        let waiter = thread::spawn(move || shared.lock().push("waiter"));
        while lock.is_fast_path_enabled() {
            thread::yield_now();
        }
        drop(guard);
        lock.lock().push("holder");
        waiter.join().unwrap();
        assert_eq!(*lock.lock(), ["waiter", "holder"]);
    });
}

//! Power loss and I/O errors at every disk operation, compared with the model.

use super::model::{StoreModel, TINY_SEGMENTS, open_store};
use crate::store::SimulatedDisk;

const CALL_COUNT: usize = 120;

fn count_operations(seed: u64) -> u64 {
    let disk = SimulatedDisk::new();
    StoreModel::new()
        .run_workload(&disk, seed, CALL_COUNT)
        .expect("a run without faults must succeed");
    disk.operation_count()
}

/// Opens `disk` after a power loss, verifies it against `model` and returns the updated model.
fn recover_and_verify(model: &StoreModel, disk: &SimulatedDisk) -> Result<StoreModel, String> {
    let (store, recovered) = open_store(disk, TINY_SEGMENTS).map_err(|error| error.to_string())?;
    store.simulate_crash();
    if !model.allows_after_power_loss(&recovered) {
        return Err(format!("the model does not allow {recovered:?}"));
    }
    let mut model = model.clone();
    model.restart_from(recovered);
    Ok(model)
}

fn inject_power_loss_at_each_operation(
    seed: u64,
    create_disk: impl Fn() -> SimulatedDisk,
) -> Result<(), String> {
    for operation_index in 0..=count_operations(seed) {
        let (disk, mut model) = (create_disk(), StoreModel::new());
        disk.inject_power_loss_at(operation_index);
        let _ = model.run_workload(&disk, seed, CALL_COUNT);
        for loss_seed in
            [0, 3 * operation_index + 1, 3 * operation_index + 2, 3 * operation_index + 3]
        {
            let add_context = |error| {
                format!("seed {seed}, operation {operation_index}, loss seed {loss_seed}: {error}")
            };
            let disk_after_loss = disk.clone_after_power_loss(loss_seed);
            let mut model = recover_and_verify(&model, &disk_after_loss).map_err(add_context)?;
            // Frames that the first recovery discarded must not reappear after a second power loss.
            model
                .run_workload(&disk_after_loss, loss_seed, 8)
                .map_err(|error| add_context(error.to_string()))?;
            recover_and_verify(&model, &disk_after_loss.clone_after_power_loss(loss_seed))
                .map_err(add_context)?;
        }
    }
    Ok(())
}

#[test]
fn power_loss_at_any_operation_preserves_confirmed_frames_atomically() {
    for seed in SimulatedDisk::get_test_seeds() {
        inject_power_loss_at_each_operation(seed, SimulatedDisk::new).unwrap();
    }
}

#[test]
fn omitted_sync_of_any_file_kind_fails_power_loss_test() {
    for suffix in [".journal", ".manifest", ".new", "/"] {
        let create_disk_without_syncs = || {
            let disk = SimulatedDisk::new();
            disk.ignore_syncs_of(suffix);
            disk
        };
        let is_detected = (0..3).any(|seed| {
            inject_power_loss_at_each_operation(seed, create_disk_without_syncs).is_err()
        });
        assert!(is_detected, "omitting the syncs of {suffix} was not detected");
    }
}

fn interrupt_recovery_at_each_operation(
    model: &StoreModel,
    create_disk: impl Fn() -> SimulatedDisk,
) -> Result<(), String> {
    for operation_index in 0.. {
        let disk = create_disk();
        disk.inject_power_loss_at(operation_index);
        let has_opened = open_store(&disk, TINY_SEGMENTS).is_ok();
        for loss_seed in [0, operation_index + 1] {
            recover_and_verify(model, &disk.clone_after_power_loss(loss_seed))
                .map_err(|error| format!("recovery operation {operation_index}: {error}"))?;
        }
        if has_opened {
            break;
        }
    }
    Ok(())
}

#[test]
fn power_loss_during_recovery_loses_no_entries() {
    for seed in SimulatedDisk::get_test_seeds() {
        for operation_index in (0..count_operations(seed)).step_by(3) {
            let (disk, mut model) = (SimulatedDisk::new(), StoreModel::new());
            disk.inject_power_loss_at(operation_index);
            let _ = model.run_workload(&disk, seed, CALL_COUNT);
            interrupt_recovery_at_each_operation(&model, || {
                disk.clone_after_power_loss(operation_index + 1)
            })
            .unwrap_or_else(|error| panic!("seed {seed}, operation {operation_index}: {error}"));
        }
    }
}

#[test]
fn power_loss_during_recovery_from_io_error_loses_no_entries() {
    for seed in SimulatedDisk::get_test_seeds() {
        for operation_index in 0..count_operations(seed) {
            let (failed_disk, mut model) = (SimulatedDisk::new(), StoreModel::new());
            failed_disk.inject_failure_at(operation_index);
            if model.run_workload(&failed_disk, seed, CALL_COUNT).is_err() {
                interrupt_recovery_at_each_operation(&model, || failed_disk.clone_after_crash())
                    .unwrap_or_else(|error| {
                        panic!("seed {seed}, operation {operation_index}: {error}")
                    });
            }
        }
    }
}

#[test]
fn io_error_followed_by_reopen_and_power_loss_loses_no_entries() {
    for seed in SimulatedDisk::get_test_seeds() {
        for operation_index in 0..count_operations(seed) {
            let (disk, mut model) = (SimulatedDisk::new(), StoreModel::new());
            disk.inject_failure_at(operation_index);
            if let Err(error) = model.run_workload(&disk, seed, CALL_COUNT) {
                let text = error.to_string();
                assert!(text.contains("the disk failed") && text.contains("simulated"), "{text}");
            }
            let verify_recovery = |model: &StoreModel, loss_seed| {
                recover_and_verify(model, &disk.clone_after_power_loss(loss_seed)).unwrap_or_else(
                    |error| panic!("seed {seed}, operation {operation_index}: {error}"),
                );
            };
            verify_recovery(&model, operation_index);
            disk.inject_failure_at(u64::MAX);
            model.run_workload(&disk, operation_index, 10).unwrap();
            verify_recovery(&model, 0);
            verify_recovery(&model, operation_index);
        }
    }
}

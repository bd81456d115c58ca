//! Resource usage of the process.

use std::fs;
use std::path::Path;

use peak_alloc::PeakAlloc;

use crate::common::get_directory_size;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// Allows for varying queue depths and the process-wide pool of message buffers.
const HEAP_TOLERANCE_BYTES: usize = 2 << 20;
/// Allows for listener threads and journal files that are open temporarily.
const HANDLE_TOLERANCE: usize = 6;

#[derive(Clone, Copy, Debug, Default)]
pub struct ResourceUsage {
    heap_bytes: usize,
    thread_count: usize,
    open_file_count: usize,
    disk_bytes: u64,
}

impl ResourceUsage {
    pub fn measure(directory: Option<&Path>) -> Self {
        let count_entries = |path| fs::read_dir(path).unwrap().count();

        Self {
            disk_bytes: directory.map_or(0, get_directory_size),
            heap_bytes: HEAP.current_usage(),
            thread_count: count_entries("/proc/self/task"),
            open_file_count: count_entries("/proc/self/fd"),
        }
    }

    pub fn find_peak(samples: &[Self]) -> Self {
        samples.iter().fold(Self::default(), |peak, sample| Self {
            heap_bytes: peak.heap_bytes.max(sample.heap_bytes),
            thread_count: peak.thread_count.max(sample.thread_count),
            open_file_count: peak.open_file_count.max(sample.open_file_count),
            disk_bytes: peak.disk_bytes.max(sample.disk_bytes),
        })
    }

    pub fn assert_no_growth_since(self, earlier: Self) {
        assert!(self.heap_bytes <= earlier.heap_bytes + HEAP_TOLERANCE_BYTES, "memory grew");
        assert!(self.thread_count <= earlier.thread_count + HANDLE_TOLERANCE, "threads grew");
        assert!(
            self.open_file_count <= earlier.open_file_count + HANDLE_TOLERANCE,
            "open files grew"
        );
        assert!(self.disk_bytes <= earlier.disk_bytes + 6 * crate::SEGMENT_BYTES, "the store grew");
    }

    pub fn check_released(self, before: Self) -> Result<(), String> {
        let is_released = self.thread_count <= before.thread_count
            && self.open_file_count <= before.open_file_count
            && self.heap_bytes <= before.heap_bytes + HEAP_TOLERANCE_BYTES;
        is_released.then_some(()).ok_or(format!("{self:?} has not returned to {before:?}"))
    }
}

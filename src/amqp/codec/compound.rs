//! Encoding of lists and maps whose items are written one at a time.

pub(super) const LIST32: u8 = 0xd0;
pub(super) const MAP32: u8 = 0xd1;

/// Counts the items of a list, or the keys and values of a map.
pub(super) struct ItemWriter<'a> {
    output: &'a mut Vec<u8>,
    count: u32,
}

impl ItemWriter<'_> {
    /// Returns the buffer to which the caller must append exactly one encoded value.
    pub(super) fn begin_item(&mut self) -> &mut Vec<u8> {
        self.count += 1;
        self.output
    }
}

/// Appends a list or a map. `format_code` is [`LIST32`] or [`MAP32`]. Returns the item count.
pub(super) fn write_compound(
    output: &mut Vec<u8>,
    format_code: u8,
    write_items: impl FnOnce(&mut ItemWriter<'_>),
) -> u32 {
    output.push(format_code);
    let start = output.len();
    output.extend([0; 8]);
    let mut items = ItemWriter { output, count: 0 };
    write_items(&mut items);
    let count = items.count;
    let size = (output.len() - start - 4) as u32;
    output[start..start + 8]
        .copy_from_slice([size.to_be_bytes(), count.to_be_bytes()].as_flattened());
    count
}

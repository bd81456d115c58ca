//! Collections for use under locks, with paged iteration and memory that is freed as they shrink.

mod name_table;
mod small_sorted_map;
mod sorted_map;
mod table;

pub(crate) use name_table::NameTable;
pub(crate) use small_sorted_map::SmallSortedMap;
pub(crate) use sorted_map::{Keyed, SortedMap};
pub(crate) use table::{Id, Table};

//! `EntryIndexMap`, compared with `BTreeMap`.

use crate::store::index::entry_map::{EntryIndexMap, IndexValue};
use fastrand::Rng;
use std::collections::BTreeMap;

const VALUE: IndexValue = IndexValue { live_bytes: 1, packed_position: 2 };

#[test]
fn entry_map_matches_btree_map_for_any_id_stride() {
    for (seed, id_stride) in [(1, 1), (2, 3), (3, 1 << 20), (4, 1 << 31), (5, 1 << 40)] {
        let (mut rng, mut map, mut model) =
            (Rng::with_seed(seed), EntryIndexMap::default(), BTreeMap::new());
        for iteration in 0..60_000_u64 {
            let id = id_stride * if rng.u8(..4) == 0 { iteration / 8 } else { rng.u64(..8000) };
            let value = IndexValue { live_bytes: rng.u32(1..), packed_position: iteration };
            // The map grows, shrinks until it is almost empty, and grows again.
            if rng.u8(..20) < [18, 1, 12][iteration as usize / 20_000] {
                assert_eq!(map.insert(id, value), model.insert(id, value));
            } else {
                assert_eq!(map.remove(id), model.remove(&id));
            }
            assert_eq!(map.get(id + 1), model.get(&(id + 1)).copied());
        }
        assert!(model.iter().all(|(&id, &value)| map.get(id) == Some(value)));
    }
}

#[test]
fn entry_map_uses_about_20_bytes_per_entry_after_removals() {
    const ENTRY_COUNT: u64 = 300_000;
    for retained_stride in [1, 2, 10, 100] {
        let mut map = EntryIndexMap::default();
        (0..ENTRY_COUNT).for_each(|id| assert!(map.insert(id, VALUE).is_none()));
        let mut removed_ids: Vec<_> =
            (0..ENTRY_COUNT).filter(|id| id % retained_stride != 0).collect();
        Rng::with_seed(1).shuffle(&mut removed_ids);
        removed_ids.into_iter().for_each(|id| assert!(map.remove(id).is_some()));
        let (live_count, overhead_bytes) = ((ENTRY_COUNT / retained_stride) as usize, 40_000);
        assert!(
            map.heap_bytes() <= 21 * live_count + overhead_bytes,
            "{} heap bytes for {live_count} entries",
            map.heap_bytes()
        );
    }
}

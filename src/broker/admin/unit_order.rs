//! Restoring the order of each Unit-of-Order in a list of messages.

/// Permutes the members of each unit among their own indexes in `items`, by ascending key. Each
/// unit lists its members as `(index, key)`, by ascending index.
pub(super) fn sort_within_units<T: Clone, K: Ord>(
    items: &mut [T],
    units: impl Iterator<Item = Vec<(usize, K)>>,
) {
    for members in units {
        let mut by_key: Vec<_> =
            members.iter().map(|(index, key)| (key, items[*index].clone())).collect();
        by_key.sort_by_key(|(key, _)| *key);
        for ((index, _), (_, item)) in members.iter().zip(by_key) {
            items[*index] = item;
        }
    }
}

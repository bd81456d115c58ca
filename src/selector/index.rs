//! Finds the subscriptions that match a message without evaluating every selector.

use foldhash::HashMap;
use indexmap::map::Entry;
use slab::Slab;

use super::Selector;
use super::ast::Condition;
use super::evaluate::EvaluationContext;
use super::key::{EqualityPredicate, IndexKey, TableId};
use crate::message::Message;

/// A map with contiguous iteration and constant-time removal.
type DenseMap<K, V> = indexmap::IndexMap<K, V, foldhash::fast::RandomState>;

/// Indexes into `keyed`. Most buckets have one, which is stored inline to avoid an allocation.
#[derive(Default)]
struct Bucket {
    first: Option<usize>,
    others: Option<Box<indexmap::IndexSet<usize, foldhash::fast::RandomState>>>,
}

impl Bucket {
    fn insert(&mut self, entry_index: usize) {
        if *self.first.get_or_insert(entry_index) != entry_index {
            self.others.get_or_insert_default().insert(entry_index);
        }
    }

    fn remove(&mut self, entry_index: usize) {
        if self.first == Some(entry_index) {
            self.first = self.others.as_mut().and_then(|others| others.pop());
        } else if let Some(others) = &mut self.others {
            others.swap_remove(&entry_index);
        }
    }

    fn len(&self) -> usize {
        self.first.iter().len() + self.others.as_ref().map_or(0, |others| others.len())
    }

    #[inline]
    fn iter(&self) -> impl Iterator<Item = &usize> {
        self.first.iter().chain(self.others.iter().flat_map(|others| others.iter()))
    }
}

/// A map from ids to values with optional selectors, which can be queried by message.
pub(crate) struct SelectorIndex<T> {
    /// Entries without an equality predicate, which are tested against every message.
    scanned: DenseMap<u64, FilteredValue<T>>,
    keyed: Slab<(EqualityPredicate, FilteredValue<T>)>,
    keyed_by_id: HashMap<u64, usize>,
    tables: DenseMap<TableId, HashMap<IndexKey<'static>, Bucket>>,
}

struct FilteredValue<T> {
    /// `None` if there is no selector, or if the indexed predicate is the entire selector.
    residual_selector: Option<Selector>,
    value: T,
}

impl<T> Default for SelectorIndex<T> {
    fn default() -> Self {
        Self {
            scanned: DenseMap::default(),
            keyed: Slab::new(),
            keyed_by_id: HashMap::default(),
            tables: DenseMap::default(),
        }
    }
}

impl<T> SelectorIndex<T> {
    /// Inserts `value`, replacing any existing entry for `id`.
    pub(crate) fn insert(&mut self, id: u64, selector: Option<Selector>, value: T) {
        self.remove(id);
        let condition = selector.as_ref().and_then(Selector::condition);
        let conjuncts = condition.map(Condition::collect_conjuncts).unwrap_or_default();
        // Index the most selective predicate: for `kind = 'order' AND id = N`, that is `id = N`.
        let predicates = conjuncts.iter().copied().filter_map(EqualityPredicate::from_condition);
        let Some(predicate) =
            predicates.min_by_key(|predicate| self.get_max_bucket_size(predicate))
        else {
            self.scanned.insert(id, FilteredValue { residual_selector: selector, value });
            return;
        };
        let entry_index = self.keyed.vacant_key();
        let table = self.tables.entry(predicate.table.clone()).or_default();
        for key in &predicate.keys {
            table.entry(key.clone()).or_default().insert(entry_index);
        }
        let residual_selector = if conjuncts.len() > 1 { selector } else { None };
        self.keyed.insert((predicate, FilteredValue { residual_selector, value }));
        self.keyed_by_id.insert(id, entry_index);
    }

    fn get_max_bucket_size(&self, predicate: &EqualityPredicate) -> usize {
        let table = self.tables.get(&predicate.table);
        let sizes =
            predicate.iterate_unrounded_keys().filter_map(|key| Some(table?.get(key)?.len()));
        sizes.max().unwrap_or(0)
    }

    pub(crate) fn remove(&mut self, id: u64) -> Option<T> {
        if let Some(entry) = self.scanned.swap_remove(&id) {
            return Some(entry.value);
        }
        let entry_index = self.keyed_by_id.remove(&id)?;
        let (predicate, entry) = self.keyed.remove(entry_index);
        if let Entry::Occupied(mut table) = self.tables.entry(predicate.table) {
            for key in &predicate.keys {
                let Some(bucket) = table.get_mut().get_mut(key) else {
                    continue;
                };
                bucket.remove(entry_index);
                if bucket.len() == 0 {
                    table.get_mut().remove(key);
                }
            }
            if table.get().is_empty() {
                table.swap_remove();
            }
        }
        Some(entry.value)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.scanned.is_empty() && self.keyed.is_empty()
    }

    /// Visits each value whose selector matches `message` once, in unspecified order, without
    /// allocating.
    #[inline]
    pub(crate) fn for_each_match<'a>(&'a self, message: &Message, mut visit: impl FnMut(&'a T)) {
        let context = EvaluationContext::new(message);
        let mut visit_if_selected = |entry: &'a FilteredValue<T>| match &entry.residual_selector {
            Some(selector) if !selector.matches_context(&context) => {}
            _ => visit(&entry.value),
        };
        self.scanned.values().for_each(&mut visit_if_selected);
        for (table, buckets) in &self.tables {
            let bucket = table.get_message_key(&context).and_then(|key| buckets.get(&key));
            for &entry_index in bucket.into_iter().flat_map(Bucket::iter) {
                visit_if_selected(&self.keyed[entry_index].1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::message::Value;

    const LITERALS: [&str; 20] = [
        "5",
        "5L",
        "5.0",
        "5f",
        "0",
        "-0.0",
        "0f",
        "0.1",
        "0.1f",
        "16777216",
        "16777217",
        "16777216f",
        "16777217.0",
        "9007199254740992",
        "9007199254740993",
        "9007199254740992.0",
        "'5'",
        "'x'",
        "TRUE",
        "FALSE",
    ];

    fn create_property_values() -> Vec<Value<'static>> {
        let mut values =
            vec![Value::Byte(5), Value::Short(0), Value::Bool(true), Value::Bool(false)];
        values.extend(["5", "x", "y"].map(|text| Value::String(text.into())));
        values.extend([5, 16_777_216, 16_777_217].map(Value::Int));
        values.extend([5, 1 << 53, (1 << 53) + 1].map(Value::Long));
        values.extend([5.0, -0.0, 0.1, 16_777_216.0, 2_f32.powi(53), f32::NAN].map(Value::Float));
        values.extend(
            [5.0, -0.0, 0.1, 0.1_f32.into(), 16_777_217.0, 2_f64.powi(53), f64::NAN]
                .map(Value::Double),
        );
        values
    }

    fn generate_selector(rng: &mut fastrand::Rng) -> Option<Selector> {
        let [x, y] = [(); 2].map(|()| LITERALS[rng.usize(..LITERALS.len())]);
        let text = match rng.u8(..11) {
            0 => return None,
            1 => String::new(),
            2 => format!("a = {x}"),
            3 => format!("{x} = b"),
            4 => format!("a = {x} AND b = {y}"),
            5 => format!("a = {x} OR a = {y}"),
            6 => format!("a = {x} OR b = {y}"),
            7 => format!("b <> {y} AND (a IN ('5', 'x') AND b IS NOT NULL)"),
            8 => format!("NOT a = {x}"),
            9 => format!("a IN ('5', 'y') OR (a = {x} OR a = {y})"),
            _ => format!("a = {x} OR a <> {y}"),
        };
        Some(text.parse().unwrap())
    }

    fn find_matching_ids(index: &SelectorIndex<u64>, message: &Message) -> Vec<u64> {
        let mut ids = Vec::new();
        index.for_each_match(message, |&id| ids.push(id));
        ids.sort_unstable();
        ids
    }

    #[test]
    fn index_with_random_selectors_matches_linear_scan() {
        let mut rng = fastrand::Rng::with_seed(2);
        let values = create_property_values();
        let mut index = SelectorIndex::default();
        let mut model = BTreeMap::new();
        for _ in 0..4000 {
            let id = rng.u64(..200);
            if rng.u8(..4) == 0 {
                assert_eq!(index.remove(id), model.remove(&id).map(|_| id));
            } else {
                let selector = generate_selector(&mut rng);
                index.insert(id, selector.clone(), id);
                model.insert(id, selector);
            }
            let [a, b] = [(); 2].map(|()| values[rng.usize(..values.len())].clone());
            let message = Message::text("").with_property("a", a).with_property("b", b);
            let is_match =
                |id: &u64| model[id].as_ref().is_none_or(|selector| selector.matches(&message));
            let expected: Vec<u64> = model.keys().copied().filter(is_match).collect();
            assert_eq!(find_matching_ids(&index, &message), expected, "{message:?}");
        }
        for id in model.into_keys() {
            assert!(!index.is_empty());
            index.remove(id);
        }
        assert!(index.is_empty() && index.tables.is_empty());
    }

    #[test]
    fn index_with_common_predicate_uses_most_selective_key() {
        for first in [0, 1 << 40, 1_i64 << 60] {
            let mut index = SelectorIndex::default();
            for n in 0..1000 {
                let selector = format!("kind = 'order' AND id = {}", first + n).parse();
                index.insert(n as u64, Some(selector.unwrap()), n as u64);
            }
            let message =
                Message::text("").with_property("kind", "order").with_property("id", first + 77);
            assert_eq!(find_matching_ids(&index, &message), [77]);

            let context = EvaluationContext::new(&message);
            let candidate_count: usize = index
                .tables
                .iter()
                .filter_map(|(table, buckets)| {
                    Some(buckets.get(&table.get_message_key(&context)?)?.len())
                })
                .sum();
            assert!(
                index.scanned.is_empty() && candidate_count <= 2,
                "{candidate_count} from {first}"
            );
        }
    }
}

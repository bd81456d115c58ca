//! Finds the policies of a destination without testing every pattern.

use foldhash::{HashMap, HashSet};

use super::Policy;
use crate::names::pattern::{MULTI_SEGMENT_WILDCARD, SINGLE_SEGMENT_WILDCARD, is_wildcard};

const ROOT_NODE: usize = 0;

/// A trie of pattern segments. Nodes refer to each other by index, so that a long pattern causes
/// no recursion.
#[derive(Clone, Debug, Default)]
pub(crate) struct PolicyIndex {
    nodes: Vec<TrieNode>,
    /// The queues that a policy names as the target of its dead letters.
    pub(super) dead_letter_queues: HashSet<String>,
}

#[derive(Clone, Debug, Default)]
struct TrieNode {
    children: HashMap<String, usize>,
    /// The policies whose patterns end at this node.
    policy_indexes: Vec<usize>,
}

impl PolicyIndex {
    pub(super) fn new(policies: &[(String, Policy)]) -> Self {
        let mut nodes = vec![TrieNode::default()];
        let mut dead_letter_queues = HashSet::default();
        for (policy_index, (pattern, policy)) in policies.iter().enumerate() {
            let mut node = ROOT_NODE;
            for segment in pattern.split('.') {
                let vacant_node = nodes.len();
                node = *nodes[node].children.entry(segment.to_owned()).or_insert(vacant_node);
                if node == vacant_node {
                    nodes.push(TrieNode::default());
                }
            }
            nodes[node].policy_indexes.push(policy_index);
            dead_letter_queues.extend(policy.iterate_dead_letter_queues().map(String::from));
        }
        Self { nodes, dead_letter_queues }
    }

    /// Returns the indexes of the policies whose patterns match `name`, in ascending order.
    pub(super) fn find_policy_indexes(&self, name: &str) -> Vec<usize> {
        let mut matched_nodes = Vec::new();
        let mut prefix_nodes = vec![ROOT_NODE];
        for segment in name.split('.') {
            let mut child_nodes = Vec::new();
            for node in prefix_nodes {
                matched_nodes.extend(self.find_child(node, MULTI_SEGMENT_WILDCARD));
                child_nodes.extend(self.find_child(node, SINGLE_SEGMENT_WILDCARD));
                // A subscription's topic may contain wildcards, whose nodes are already included.
                if !is_wildcard(segment) {
                    child_nodes.extend(self.find_child(node, segment));
                }
            }
            prefix_nodes = child_nodes;
        }
        let nodes = matched_nodes.iter().chain(&prefix_nodes).map(|&node| &self.nodes[node]);
        let mut indexes: Vec<_> = nodes.flat_map(|node| &node.policy_indexes).copied().collect();
        indexes.sort_unstable();
        indexes
    }

    fn find_child(&self, node: usize, segment: &str) -> Option<usize> {
        #[cfg(test)]
        tests::LOOKUP_COUNT.with(|count| count.update(|count| count + 1));
        self.nodes.get(node)?.children.get(segment).copied()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::names::{Queue, pattern};
    use crate::settings::BrokerSettings;

    thread_local! {
        pub(super) static LOOKUP_COUNT: Cell<usize> = const { Cell::new(0) };
    }

    #[test]
    fn index_with_random_patterns_matches_linear_scan() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut generate_pattern = || {
            let mut segments: Vec<_> =
                (0..rng.usize(..4)).map(|_| ["a", "b", "", "*"][rng.usize(..4)]).collect();
            segments.push(["a", "b", "*", ">"][rng.usize(..4)]);
            segments.join(".")
        };
        let policies: Vec<_> = (0..200).map(|_| (generate_pattern(), Policy::new())).collect();
        let index = PolicyIndex::new(&policies);
        for name in std::iter::repeat_with(generate_pattern).take(500) {
            let expected: Vec<_> = (0..policies.len())
                .filter(|&policy_index| pattern::matches(&policies[policy_index].0, &name))
                .collect();
            assert_eq!(index.find_policy_indexes(&name), expected, "{name}");
        }
    }

    #[test]
    fn resolution_lookup_count_is_independent_of_policy_count() {
        let lookup_counts = [10, 10_000].map(|policy_count| {
            let mut settings = BrokerSettings::new();
            for tenant in 1..=policy_count {
                let policy = Policy::new().max_deliveries(tenant);
                settings = settings.policy(format!("tenant.{tenant}.>"), policy);
            }
            let settings = settings.into_validated().unwrap();
            LOOKUP_COUNT.set(0);
            let policy = settings.resolve_policy(&Queue::new("tenant.7.orders").unwrap().into());
            assert_eq!(policy.max_deliveries, 7);
            LOOKUP_COUNT.get()
        });
        assert_eq!(lookup_counts, [9, 9], "expected 3 lookups for each of 3 segments");
    }
}

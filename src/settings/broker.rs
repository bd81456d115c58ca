//! The settings of an embedded broker.

use super::dead_letter::{is_explicit_dead_letter_pattern, is_implicit_dead_letter_queue};
use super::policy_index::PolicyIndex;
use super::{Limits, Policy, ResolvedPolicy, range};
use crate::error::Result;
use crate::names::{Destination, pattern};
use crate::runtime::clock::ManualClock;

/// The builder of an embedded broker. Start with [`Broker::builder`](crate::Broker::builder), and
/// finish with [`in_memory`](Self::in_memory) or `open`. Those two calls validate the settings.
#[derive(Clone, Debug)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Deserialize),
    serde(default, deny_unknown_fields, expecting = "a table of the broker's settings")
)]
pub struct BrokerSettings {
    #[cfg_attr(feature = "serde", serde(with = "range::memory_limit"))]
    pub(crate) memory_limit: u64,
    #[cfg_attr(feature = "serde", serde(with = "range::cache_size"))]
    pub(crate) cache_size: u64,
    #[cfg_attr(feature = "serde", serde(with = "range::disk_limit"))]
    pub(crate) disk_limit: Option<u64>,
    #[cfg_attr(feature = "serde", serde(with = "range::segment_size"))]
    pub(crate) segment_size: Option<u64>,
    pub(crate) accept_persistent: bool,
    pub(crate) limits: Limits,
    #[cfg_attr(
        feature = "serde",
        serde(deserialize_with = "super::deserialize::deserialize_policies")
    )]
    pub(crate) policies: Vec<(String, Policy)>,
    /// The index of `policies`, which [`Self::into_validated`] builds.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) policy_index: PolicyIndex,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) clock: Option<ManualClock>,
    /// Maintenance mode: the application's policies are unknown, so no policy is applied.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) is_maintenance_mode: bool,
}

impl Default for BrokerSettings {
    fn default() -> Self {
        Self {
            memory_limit: 2 << 30,
            cache_size: 64 << 20,
            disk_limit: None,
            segment_size: None,
            accept_persistent: false,
            limits: Limits::default(),
            policies: Vec::new(),
            policy_index: PolicyIndex::default(),
            clock: None,
            is_maintenance_mode: false,
        }
    }
}

impl BrokerSettings {
    /// Returns the default settings, like [`Broker::builder`](crate::Broker::builder).
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the total memory that all destinations may use, in bytes. The value must be at least 1,
    /// and the default is 2 GiB.
    ///
    /// Sessions that have unsettled deliveries may exceed the limit by an eighth, so that they can
    /// forward their messages. The cache, idle groups and duplicate keys have separate limits.
    #[must_use]
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = bytes;
        self
    }

    /// Sets the size of the in-memory cache of persistent messages, in bytes. Messages that are not
    /// cached are read from disk on demand. The default is 64 MiB.
    #[must_use]
    pub fn cache_size(mut self, bytes: u64) -> Self {
        self.cache_size = bytes;
        self
    }

    /// Sets the disk space that the store may use, in bytes. At the limit, sends wait for space.
    /// The value must be at least 1, and by default there is no limit.
    #[must_use]
    pub fn disk_limit(mut self, bytes: u64) -> Self {
        self.disk_limit = Some(bytes);
        self
    }

    /// Sets the size of the journal's segment files in bytes, which is the granularity at which
    /// disk space is reclaimed. The value must be at least 1.
    #[must_use]
    pub fn segment_size(mut self, bytes: u64) -> Self {
        self.segment_size = Some(bytes);
        self
    }

    /// Sets whether an in-memory broker accepts persistent messages, although it cannot store them
    /// durably. This setting is intended for tests.
    #[must_use]
    pub fn accept_persistent(mut self, accept: bool) -> Self {
        self.accept_persistent = accept;
        self
    }

    /// Sets the size limits for messages, names and selectors.
    #[must_use]
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Applies `policy` to the queues and topics whose names match `pattern`. Names consist of
    /// dot-separated segments. In a pattern, `*` matches one segment and a final `>` matches one or
    /// more, so `">"` matches every name.
    ///
    /// If several matching policies set the same key, the pattern with the most literal segments
    /// takes precedence, then a pattern without `>`, then the policy that was added last.
    ///
    /// A dead-letter queue takes `memory_limit`, `max_messages` and `when_full` only from a pattern
    /// that starts with the segment `DLQ` or has no wildcard. Otherwise it has no limit of its own.
    #[must_use]
    pub fn policy(mut self, pattern: impl Into<String>, policy: Policy) -> Self {
        self.policies.push((pattern.into(), policy));
        self
    }

    /// Sets a manual clock, with which a test controls the broker's time.
    #[must_use]
    pub fn clock(mut self, clock: &ManualClock) -> Self {
        self.clock = Some(clock.clone());
        self
    }

    /// Returns whether any setting requires an embedded broker.
    #[cfg(feature = "amqp")]
    pub(crate) fn requires_embedded_broker(&self) -> bool {
        let default = Self::default();
        (self.memory_limit, self.cache_size) != (default.memory_limit, default.cache_size)
            || self.disk_limit.or(self.segment_size).is_some()
            || !self.policies.is_empty()
            || self.clock.is_some()
    }

    /// Validates the settings, and sorts the policies so that the most specific one is applied
    /// last.
    pub(crate) fn into_validated(mut self) -> Result<Self> {
        self.limits.validate()?;
        range::memory_limit::validate(self.memory_limit)?;
        range::cache_size::validate(self.cache_size)?;
        range::disk_limit::validate(self.disk_limit)?;
        range::segment_size::validate(self.segment_size)?;
        for (pattern, policy) in &self.policies {
            pattern::validate_pattern(pattern)?;
            policy.validate(pattern)?;
        }
        self.policies.sort_by_key(|(pattern, _)| {
            let literal_segment_count =
                pattern.split('.').filter(|segment| !pattern::is_wildcard(segment)).count();
            (literal_segment_count, !pattern.ends_with(pattern::MULTI_SEGMENT_WILDCARD))
        });
        self.policy_index = PolicyIndex::new(&self.policies);
        Ok(self)
    }

    /// Resolves the policy of a queue, or of a subscription to a topic.
    pub(crate) fn resolve_policy(&self, destination: &Destination) -> ResolvedPolicy {
        if self.is_maintenance_mode {
            return ResolvedPolicy::for_maintenance();
        }
        let name = destination.name();
        let policy_indexes = self.policy_index.find_policy_indexes(name);
        let policies = policy_indexes.iter().map(|&index| &self.policies[index]);
        let mut resolved_policy = ResolvedPolicy::default();
        for (_, policy) in policies.clone() {
            resolved_policy.apply_policy(policy);
        }
        if !destination.is_topic()
            && (is_implicit_dead_letter_queue(name)
                || self.policy_index.dead_letter_queues.contains(name))
        {
            let explicit_policies = policies
                .filter(|(pattern, _)| is_explicit_dead_letter_pattern(pattern))
                .map(|(_, policy)| policy);
            resolved_policy.configure_as_dead_letter_queue(explicit_policies);
        }
        resolved_policy
    }
}

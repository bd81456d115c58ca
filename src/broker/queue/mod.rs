//! A queue or subscription: a backlog and an ingress buffer, each behind its own lock.
//!
//! A queue knows only its policy, the memory budget and the clock. It returns the consequences of
//! a change as [`QueueEffects`], which the engine applies after the lock is released.

mod admission;
mod counts;
mod detached;
mod effects;
mod ingress;
mod receivers;
mod shared;
mod state;

pub(super) use admission::{AdmissionRequest, AdmissionRule, EvictionQuota};
pub use counts::Counts;
pub(super) use detached::{DetachedKey, DetachedRole};
pub(super) use effects::QueueEffects;
pub(super) use ingress::{EnqueueHints, IngressGuard};
pub(super) use receivers::{ReceiverKey, ReceiverList};
pub(super) use shared::QueueShared;
pub(super) use state::{QueueState, ScheduledDeadlines, get_eviction_cause};

//! Validation of the broker's attach response. The broker may grant less than was requested, and
//! the requester must detect that (AMQP 1.0, section 2.6.3).

use fe2o3_amqp_types::definitions::SenderSettleMode;
use fe2o3_amqp_types::messaging::{
    DistributionMode, Outcome, Source, TargetArchetype, TerminusDurability, TerminusExpiryPolicy,
};
use fe2o3_amqp_types::performatives::Attach;
use serde_amqp::Value;

use super::terminus::{OUTCOMES, Selection, TRANSACTION_CAPABILITIES, Terminus};
use crate::amqp::codec::capabilities::PeerCapabilities;
use crate::amqp::codec::errors::create_unsupported_error;
use crate::error::Error;

fn require_feature(is_supported: bool, reason: &str) -> Result<(), Error> {
    is_supported.then_some(()).ok_or_else(|| create_unsupported_error(reason))
}

/// Returns `Error::Unsupported` if `response` omits a feature that `terminus` requires.
pub(super) fn validate_attach_response(
    terminus: &Terminus,
    response: &Attach,
) -> Result<(), Error> {
    match (terminus, response.source.as_deref(), response.target.as_deref()) {
        (Terminus::Target(_) | Terminus::Subscription(_), ..) => Ok(()),
        (Terminus::Temporary(_), _, target) => require_feature(
            matches!(target, Some(TargetArchetype::Target(target)) if target.address.is_some()),
            "this broker does not support temporary destinations",
        ),
        (Terminus::Coordinator, _, target) => require_feature(
            target.is_some_and(supports_transactions),
            "this broker lacks local transactions that span and share AMQP sessions, which a \
                 commit and a confirmed acknowledgement need",
        ),
        (Terminus::Browser(selection), Some(source), _) => {
            let reason = "this broker does not support browsing: distribution-mode is not copy";
            require_feature(has_copy_mode(source), reason)?;
            validate_filters(selection, source)
        }
        (Terminus::Source(selection), Some(source), _) => {
            validate_settlement(response, source)?;
            require_feature(
                selection.destination.is_topic() || !has_copy_mode(source),
                "this broker would retain acknowledged queue messages: distribution-mode is \
                 copy",
            )?;
            require_feature(
                !terminus.is_durable() || is_durable_source(source),
                "this broker would not retain a durable subscription",
            )?;
            validate_filters(selection, source)
        }
        (Terminus::Source(_) | Terminus::Browser(_), None, _) => {
            Err(create_unsupported_error("the broker's attach response has no source"))
        }
    }
}

fn supports_transactions(target: &TargetArchetype) -> bool {
    let TargetArchetype::Coordinator(coordinator) = target else {
        return false;
    };
    let offered = coordinator.capabilities.as_ref();
    offered.is_some_and(|offered| {
        TRANSACTION_CAPABILITIES.iter().all(|capability| offered.0.contains(capability))
    })
}

fn has_copy_mode(source: &Source) -> bool {
    matches!(source.distribution_mode, Some(DistributionMode::Copy))
}

fn is_durable_source(source: &Source) -> bool {
    !matches!(source.durable, TerminusDurability::None)
        && source.expiry_policy == TerminusExpiryPolicy::Never
}

fn validate_settlement(response: &Attach, source: &Source) -> Result<(), Error> {
    let keeps_unsettled = response.snd_settle_mode == SenderSettleMode::Unsettled
        && !matches!(source.default_outcome, Some(Outcome::Accepted(_) | Outcome::Rejected(_)));
    require_feature(
        keeps_unsettled,
        "this broker may discard a message before it is acknowledged",
    )?;
    let offered = || source.outcomes.iter().flat_map(|array| &array.0);
    require_feature(
        OUTCOMES.iter().all(|outcome| offered().any(|symbol| symbol.0 == *outcome)),
        "this broker lacks one of the outcomes accepted, rejected, released and \
                 modified",
    )
}

fn validate_filters(selection: &Selection, source: &Source) -> Result<(), Error> {
    // A null filter matches every message.
    let is_applied = |name| {
        let filter = source.filter.as_ref().and_then(|filters| filters.get(name));
        filter.is_some_and(|filter| *filter != Value::Null)
    };
    require_feature(
        selection.create_filters(PeerCapabilities::default())?.keys().all(is_applied),
        "this broker ignores selectors or no-local",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::names::Queue;

    /// Whether a browser with a selector accepts its own attach, after `modify`, as the response.
    fn is_browser_response_valid(modify: impl FnOnce(&mut Source)) -> bool {
        let terminus = Terminus::Browser(Selection {
            destination: Queue::new("work").unwrap().into(),
            selector: Some("n = 1".parse().unwrap()),
            stored_filter: None,
            no_local: false,
            subscription: None,
            options: None,
        });
        let attach = terminus.create_attach(1, terminus.destination(), PeerCapabilities::default());
        let mut response = attach.unwrap();
        modify(response.source.as_mut().unwrap());
        validate_attach_response(&terminus, &response).is_ok()
    }

    #[test]
    fn browser_attach_without_copy_mode_is_rejected() {
        assert!(is_browser_response_valid(|_| {}));
        for mode in [None, Some(DistributionMode::Move)] {
            assert!(!is_browser_response_valid(|source| source.distribution_mode = mode));
        }
    }

    #[test]
    fn attach_response_with_null_filter_is_rejected() {
        assert!(!is_browser_response_valid(|source| {
            let filters = source.filter.as_mut().unwrap();
            filters.insert("jms-selector".into(), Value::Null);
        }));
    }
}

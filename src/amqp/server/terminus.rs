//! Interprets the termini of an attach frame, by the AMQP JMS Mapping.

use fe2o3_amqp_types::definitions::Fields;
use fe2o3_amqp_types::messaging::{
    DistributionMode, FilterSet, Source, TerminusDurability, TerminusExpiryPolicy,
};
use fe2o3_amqp_types::performatives::Attach;
use serde_amqp::Value;
use serde_amqp::descriptor::Descriptor;
use serde_amqp::primitives::{Array, Symbol};

use crate::amqp::codec::mapping::get_terminus_capability;
use crate::amqp::protocol::extensions::{self, get_bool_field, get_text_field};
use crate::error::{Error, Result};
use crate::names::{Destination, DestinationKind, Queue, Topic};
use crate::settings::{ConsumerRequest, Limits, SubscriptionKind};

const SELECTOR_FILTER: (u64, &str) = (0x0000_468c_0000_0004, "apache.org:selector-filter:string");
const NO_LOCAL_FILTER: (u64, &str) = (0x0000_468c_0000_0003, "apache.org:no-local-filter:list");

pub(super) type Capabilities = Option<Array<Symbol>>;

pub(super) fn has_capability(capabilities: &Capabilities, name: &str) -> bool {
    capabilities.iter().flat_map(|array| &array.0).any(|capability| capability.0 == name)
}

/// Returns the kind that a terminus capability names. The default is a queue.
fn get_requested_kind(capabilities: &Capabilities) -> DestinationKind {
    use DestinationKind::{Queue, TemporaryQueue, TemporaryTopic, Topic};
    let is_requested =
        |kind: &DestinationKind| has_capability(capabilities, get_terminus_capability(*kind));
    [TemporaryTopic, TemporaryQueue, Topic].into_iter().find(is_requested).unwrap_or(Queue)
}

/// Returns the kind of the temporary destination for a dynamic terminus.
pub(super) fn get_dynamic_kind(capabilities: &Capabilities) -> DestinationKind {
    match get_requested_kind(capabilities) {
        DestinationKind::Topic | DestinationKind::TemporaryTopic => DestinationKind::TemporaryTopic,
        _ => DestinationKind::TemporaryQueue,
    }
}

pub(super) fn parse_address(address: &str, capabilities: &Capabilities) -> Result<Destination> {
    match get_requested_kind(capabilities) {
        DestinationKind::Queue => Queue::new(address).map(Destination::from),
        DestinationKind::Topic => Topic::new(address).map(Destination::from),
        temporary_kind => Ok(Destination::new_unchecked(temporary_kind, address)),
    }
}

/// Whether `destination` is a queue whose name has the form that the broker generates. A client
/// without JMS names a temporary destination by its address alone.
pub(super) fn has_temporary_name(destination: &Destination) -> bool {
    let suffix = destination.name().strip_prefix("ID:");
    destination.kind() == DestinationKind::Queue
        && suffix.is_some_and(|id| uuid::Uuid::try_parse(id).is_ok())
}

/// Returns the subscription's name, which precedes `|` in the name of a link.
pub(super) fn get_subscription_name(attach: &Attach) -> &str {
    let name = get_text_field(attach.properties.as_ref(), extensions::SUBSCRIPTION);
    name.unwrap_or_else(|| attach.name.split('|').next().unwrap_or_default())
}

/// Whether the subscription's name is not scoped by a client id.
pub(super) fn is_global_subscription(attach: &Attach) -> bool {
    let capabilities =
        attach.source.as_ref().map_or(&attach.desired_capabilities, |source| &source.capabilities);
    has_capability(capabilities, "global")
}

pub(super) fn is_browser_source(source: &Source, destination: &Destination) -> bool {
    !destination.is_topic() && source.distribution_mode == Some(DistributionMode::Copy)
}

/// Converts a source to a request, and removes the filters that the server does not apply.
pub(super) fn create_consumer_request(
    attach: &Attach,
    source: &mut Source,
    destination: Destination,
    limits: &Limits,
) -> Result<ConsumerRequest> {
    let properties: Option<&Fields> = attach.properties.as_ref();
    let is_durable = source.durable != TerminusDurability::None
        && source.expiry_policy == TerminusExpiryPolicy::Never;
    let kind = match (has_capability(&source.capabilities, "shared"), is_durable) {
        // Clients without JMS request a durable terminus for a queue too.
        (false, _)
            if !destination.is_topic()
                && get_text_field(properties, extensions::SUBSCRIPTION).is_none() =>
        {
            None
        }
        (false, false) => None,
        (false, true) => Some(SubscriptionKind::Durable),
        (true, false) => Some(SubscriptionKind::Shared),
        (true, true) => Some(SubscriptionKind::SharedDurable),
    };
    let mut request = ConsumerRequest {
        destination,
        selector: None,
        subscription: kind.map(|kind| (kind, get_subscription_name(attach).to_owned())),
        is_no_local: false,
        is_exclusive: get_bool_field(properties, extensions::EXCLUSIVE) == Some(true),
        allows_multiple_in_flight: false,
        is_pooled: false,
    };
    let mut applied_filters = FilterSet::new();
    for (name, filter) in source.filter.take().into_iter().flatten() {
        let Value::Described(described) = &filter else { continue };
        if has_descriptor(&described.descriptor, SELECTOR_FILTER) {
            let (Value::String(text), None) = (&described.value, &request.selector) else {
                return Err(Error::Unsupported(
                    "a source may have 1 selector, which is a string".to_owned(),
                ));
            };
            request.selector = limits.parse_selector(text)?;
        } else if has_descriptor(&described.descriptor, NO_LOCAL_FILTER) {
            request.is_no_local = request.destination.is_topic();
        } else {
            continue;
        }
        applied_filters.insert(name, filter);
    }
    source.filter = (!applied_filters.is_empty()).then_some(applied_filters);
    Ok(request)
}

fn has_descriptor(descriptor: &Descriptor, (code, name): (u64, &str)) -> bool {
    match descriptor {
        Descriptor::Code(actual) => *actual == code,
        Descriptor::Name(actual) => actual.0 == name,
    }
}

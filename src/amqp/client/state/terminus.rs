//! The remote terminus of a link, and the attach frame that requests it.

use fe2o3_amqp_types::definitions::{Fields, Role, SenderSettleMode};
use fe2o3_amqp_types::messaging::{
    DeleteOnClose, DistributionMode, FilterSet, Modified, Outcome, Source, Target, TargetArchetype,
    TerminusDurability, TerminusExpiryPolicy,
};
use fe2o3_amqp_types::performatives::Attach;
use fe2o3_amqp_types::transaction::{Coordinator, TxnCapability};
use serde_amqp::Value;
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;
use serde_amqp::primitives::{Array, Symbol};

use crate::amqp::codec::capabilities::{PeerCapabilities, Product};
use crate::amqp::codec::errors::create_unsupported_error;
use crate::amqp::codec::mapping::get_terminus_capability;
use crate::amqp::codec::value::create_symbol_array;
use crate::amqp::protocol::create_attach;
use crate::amqp::protocol::extensions::{self, ConsumerStatus};
use crate::error::Error;
use crate::names::{Destination, DestinationKind, pattern};
use crate::selector::{Selector, SelectorDialect};

const SELECTOR_FILTER: u64 = 0x0000_468c_0000_0004;
const NO_LOCAL_FILTER: u64 = 0x0000_468c_0000_0003;
/// Each link has its own session. A transaction therefore spans sessions, and a sender's session
/// carries every transaction that sends to its destination.
pub(super) const TRANSACTION_CAPABILITIES: [TxnCapability; 3] = [
    TxnCapability::LocalTransactions,
    TxnCapability::MultiTxnsPerSsn,
    TxnCapability::MultiSsnsPerTxn,
];
pub(super) const OUTCOMES: [&str; 4] =
    ["amqp:accepted:list", "amqp:rejected:list", "amqp:released:list", "amqp:modified:list"];

#[derive(Clone, Debug)]
pub(crate) enum Terminus {
    Target(Destination),
    /// An idle sender link. The broker retains the temporary destination while it is attached.
    Temporary(DestinationKind),
    Coordinator,
    Source(Selection),
    Browser(Selection),
    /// A durable subscription identified by name only, attached in order to inspect or delete it.
    Subscription(Subscription),
}

/// The destination, filters and subscription of a consumer or browser.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Selection {
    pub destination: Destination,
    pub selector: Option<Selector>,
    /// The text that an existing subscription has for `selector`. Another text would redefine it.
    pub stored_filter: Option<String>,
    pub no_local: bool,
    pub subscription: Option<Subscription>,
    /// `None` for a browser. Only a nookmq server applies them.
    pub options: Option<ConsumerOptions>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ConsumerOptions {
    /// Consumers with the same number own a Unit-of-Order together.
    pub session_number: u64,
    pub allows_multiple_in_flight: bool,
    pub is_exclusive: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Subscription {
    pub name: String,
    pub durable: bool,
    pub shared: bool,
    /// Whether the name is not scoped to a client id.
    pub global: bool,
}

impl Terminus {
    pub(crate) fn destination(&self) -> Option<&Destination> {
        match self {
            Self::Target(destination) => Some(destination),
            Self::Source(selection) | Self::Browser(selection) => Some(&selection.destination),
            Self::Temporary(_) | Self::Coordinator | Self::Subscription(_) => None,
        }
    }

    pub(crate) fn is_durable(&self) -> bool {
        match self {
            Self::Source(selection) => selection.durable_name().is_some(),
            terminus => matches!(terminus, Self::Subscription(_)),
        }
    }

    /// `serial` is unique within the connection. `name` is the broker's name for the destination.
    pub(crate) fn create_attach(
        &self,
        serial: u64,
        name: Option<&Destination>,
        peer: PeerCapabilities,
    ) -> Result<Attach, Error> {
        let address = name.map(|name| format_terminus_address(name, peer)).transpose()?;
        // Subscription names cannot contain `|`, so this name cannot collide with one.
        let link_name = format!("nookmq|link{serial}");
        let mut attach = match self {
            Self::Target(destination) => create_sender_attach(
                link_name,
                Target {
                    address,
                    capabilities: Some(create_symbol_array([get_terminus_capability(
                        destination.kind(),
                    )])),
                    ..Target::default()
                },
            ),
            Self::Temporary(kind) => {
                create_sender_attach(link_name, create_temporary_target(*kind))
            }
            Self::Coordinator => {
                let capabilities = Some(Array(TRANSACTION_CAPABILITIES.to_vec()));
                create_sender_attach(link_name, Coordinator { capabilities })
            }
            Self::Source(selection)
                if selection.no_local && self.is_durable() && peer.product == Product::Classic =>
            {
                return Err(create_unsupported_error(
                    "on ActiveMQ Classic a durable subscription is no-local only until its \
                     connection ends",
                ));
            }
            Self::Source(selection) => {
                let source = Some(selection.create_source(address, peer)?);
                match &selection.subscription {
                    Some(subscription) => {
                        create_receiver_attach(subscription.format_link_name(serial, peer)?, source)
                    }
                    None => create_receiver_attach(link_name, source),
                }
            }
            Self::Browser(selection) => {
                let mut source = selection.create_source(address, peer)?;
                source.distribution_mode = Some(DistributionMode::Copy);
                Attach {
                    snd_settle_mode: SenderSettleMode::Settled,
                    ..create_receiver_attach(link_name, Some(source))
                }
            }
            Self::Subscription(subscription) => Attach {
                desired_capabilities: subscription
                    .global
                    .then(|| create_symbol_array(["shared", "global"])),
                ..create_receiver_attach(subscription.format_link_name(serial, peer)?, None)
            },
        };
        if peer.is_nookmq {
            attach.properties = Some(self.create_extension_properties());
        } else if matches!(self, Self::Source(Selection { options: Some(options), .. }) if options.is_exclusive)
        {
            return Err(create_unsupported_error(
                "an exclusive consumer requires a nookmq server; make the queue exclusive in the broker",
            ));
        }
        Ok(attach)
    }

    fn create_extension_properties(&self) -> Fields {
        let mut properties = Fields::new();
        let mut add_property = |key: &str, value: Value| properties.insert(key.into(), value);
        if let Self::Source(Selection { subscription: Some(subscription), .. })
        | Self::Subscription(subscription) = self
        {
            add_property(extensions::SUBSCRIPTION, subscription.name.as_str().into());
        }
        if let Self::Source(Selection { options: Some(options), .. }) = self {
            add_property(extensions::STATUS, ConsumerStatus::NeverStarted.as_str().into());
            add_property(extensions::SESSION, options.session_number.into());
            add_property(extensions::MULTIPLE_IN_FLIGHT, options.allows_multiple_in_flight.into());
            add_property(extensions::EXCLUSIVE, options.is_exclusive.into());
        }
        properties
    }
}

/// Returns the address of `destination`. Fails if the broker would parse part of it as syntax.
fn format_terminus_address(
    destination: &Destination,
    peer: PeerCapabilities,
) -> Result<String, Error> {
    let name = &*peer.format_address(destination);
    let reason = match peer.product {
        _ if peer.is_nookmq => return Ok(name.to_owned()),
        Product::Artemis | Product::Classic if name.contains('?') => {
            "the broker would read what follows `?` as options"
        }
        Product::Artemis if name.split('.').any(|segment| segment == "#") => {
            "Artemis would read `#` as a wildcard; the wildcards here are `*` and `>`"
        }
        Product::Classic if name.contains(',') => "ActiveMQ Classic would read `,` as a list",
        // Their multi-segment wildcard matches zero or more segments; `>` matches one or more.
        product @ (Product::Artemis | Product::Classic) if destination.has_wildcards() => {
            let wildcard = if product == Product::Artemis { "*.#" } else { "*.>" };
            let last_segment = destination.name().rsplit('.').next();
            return Ok(match name.strip_suffix(pattern::MULTI_SEGMENT_WILDCARD) {
                Some(stem) if last_segment == Some(pattern::MULTI_SEGMENT_WILDCARD) => {
                    format!("{stem}{wildcard}")
                }
                _ => name.to_owned(),
            });
        }
        Product::Other if destination.has_wildcards() => "this broker's wildcard syntax is unknown",
        _ => return Ok(name.to_owned()),
    };
    Err(Error::Unsupported(format!("{destination}: {reason}")))
}

impl Selection {
    pub(crate) fn durable_name(&self) -> Option<&str> {
        let subscription = self.subscription.as_ref()?;
        subscription.durable.then_some(&subscription.name)
    }

    /// Whether both consume from the same unshared subscription. Their links would have the same
    /// name, so the second would steal the first.
    pub(crate) fn has_same_link_name(&self, other: &Self) -> bool {
        self.subscription.as_ref().is_some_and(|subscription| !subscription.shared)
            && self.subscription == other.subscription
    }

    /// Whether both name the same subscription but define it differently.
    pub(crate) fn has_conflicting_definition(&self, other: &Self) -> bool {
        self.subscription.is_some()
            && self.subscription == other.subscription
            && (&self.destination, &self.selector, &self.stored_filter, self.no_local)
                != (&other.destination, &other.selector, &other.stored_filter, other.no_local)
    }

    fn create_source(
        &self,
        address: Option<String>,
        peer: PeerCapabilities,
    ) -> Result<Source, Error> {
        let mut capabilities = vec![get_terminus_capability(self.destination.kind())];
        let mut source = Source {
            address,
            expiry_policy: TerminusExpiryPolicy::LinkDetach,
            filter: Some(self.create_filters(peer)?).filter(|filters| !filters.is_empty()),
            default_outcome: Some(Outcome::Modified(Modified {
                delivery_failed: Some(true),
                undeliverable_here: None,
                message_annotations: None,
            })),
            outcomes: Some(create_symbol_array(OUTCOMES)),
            ..Source::default()
        };
        if let Some(subscription) = &self.subscription {
            capabilities.extend(subscription.shared.then_some("shared"));
            capabilities.extend(subscription.global.then_some("global"));
            if subscription.durable {
                source.durable = TerminusDurability::UnsettledState;
                source.expiry_policy = TerminusExpiryPolicy::Never;
                source.distribution_mode = Some(DistributionMode::Copy);
            }
        }
        source.capabilities = Some(create_symbol_array(capabilities));
        Ok(source)
    }

    pub(super) fn create_filters(&self, peer: PeerCapabilities) -> Result<FilterSet, Error> {
        let mut filters = FilterSet::new();
        let mut add_filter = |name, code, value| {
            let descriptor = Descriptor::Code(code);
            let filter = Value::Described(Box::new(Described { descriptor, value }));
            filters.insert(Symbol::from(name), filter);
        };
        if let Some(selector) = &self.selector {
            let text = match (&self.stored_filter, get_selector_dialect(peer)) {
                (Some(text), _) => text.clone(),
                (None, Some(dialect)) => rewrite_selector(selector, dialect)?,
                (None, None) => selector.as_str().to_owned(),
            };
            add_filter("jms-selector", SELECTOR_FILTER, Value::String(text));
        }
        if self.has_no_local_filter() {
            add_filter("no-local", NO_LOCAL_FILTER, Value::List(Vec::new()));
        }
        Ok(filters)
    }

    pub(crate) fn has_no_local_filter(&self) -> bool {
        self.no_local && self.destination.is_topic()
    }

    /// Returns the selector text of `source`, the broker's description of an existing subscription,
    /// if the subscription has the same filters as this selection.
    pub(crate) fn find_equivalent_filter(
        &self,
        source: &Source,
        peer: PeerCapabilities,
    ) -> Option<String> {
        // The broker chooses the filter names, so only the descriptors identify the filters.
        let find_filter = |code| {
            source.filter.as_ref()?.values().find_map(|filter| match filter {
                Value::Described(filter) if filter.descriptor == Descriptor::Code(code) => {
                    Some(&filter.value)
                }
                _ => None,
            })
        };
        let Value::String(text) = find_filter(SELECTOR_FILTER)? else { return None };
        let is_equivalent = find_filter(NO_LOCAL_FILTER).is_some() == self.has_no_local_filter()
            && self.selector.as_ref()?.is_equivalent_filter(text, get_selector_dialect(peer)?);
        is_equivalent.then(|| text.clone())
    }
}

pub(crate) fn rewrite_selector(
    selector: &Selector,
    dialect: SelectorDialect,
) -> Result<String, Error> {
    selector
        .format_filter(dialect)
        .map_err(|reason| Error::Unsupported(format!("selector {:?}: {reason}", selector.as_str())))
}

/// Returns `None` for a broker that receives a selector's text unchanged.
pub(crate) fn get_selector_dialect(peer: PeerCapabilities) -> Option<SelectorDialect> {
    match peer.product {
        Product::Artemis => Some(SelectorDialect::Artemis),
        Product::Classic => Some(SelectorDialect::Classic),
        _ => None,
    }
}

impl Subscription {
    /// The broker reads the subscription name up to `|`. The suffix makes the link name unique.
    fn format_link_name(&self, serial: u64, peer: PeerCapabilities) -> Result<String, Error> {
        // A nookmq server reads the name from an attach property.
        if peer.is_nookmq {
            return Ok(format!("nookmq|subscription{serial}"));
        }
        if self.name.contains('|') {
            return Err(create_unsupported_error("a remote subscription name cannot contain `|`"));
        }
        if self.shared && !peer.supports_shared_subscriptions {
            return Err(create_unsupported_error("this broker has no shared subscriptions"));
        }
        Ok(match (self.shared, self.global, self.durable) {
            (false, ..) => self.name.clone(),
            (true, false, true) => format!("{}|{serial}", self.name),
            (true, false, false) => format!("{}|volatile{serial}", self.name),
            (true, true, true) => format!("{}|global{serial}", self.name),
            (true, true, false) => format!("{}|global-volatile{serial}", self.name),
        })
    }
}

fn create_temporary_target(kind: DestinationKind) -> Target {
    let mut node = Fields::new();
    node.insert("lifetime-policy".into(), DeleteOnClose::new().into());
    Target {
        dynamic: true,
        dynamic_node_properties: Some(node),
        expiry_policy: TerminusExpiryPolicy::LinkDetach,
        capabilities: Some(create_symbol_array([get_terminus_capability(kind)])),
        ..Target::default()
    }
}

fn create_sender_attach(name: String, target: impl Into<TargetArchetype>) -> Attach {
    let source = Source {
        outcomes: Some(create_symbol_array(OUTCOMES.into_iter().take(2))),
        ..Source::default()
    };
    Attach {
        role: Role::Sender,
        target: Some(Box::new(target.into())),
        ..create_receiver_attach(name, Some(source))
    }
}

fn create_receiver_attach(name: String, source: Option<Source>) -> Attach {
    Attach {
        snd_settle_mode: SenderSettleMode::Unsettled,
        source: source.map(Box::new),
        target: Some(Box::new(Target::default().into())),
        ..create_attach(name, Role::Receiver)
    }
}

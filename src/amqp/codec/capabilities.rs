//! The capabilities of the remote peer, and the behaviour that depends on its product.

use fe2o3_amqp_types::performatives::Open;
use serde_amqp::Value;
use serde_amqp::primitives::Symbol;

use super::errors::create_unsupported_error;
use crate::error::Error;
use crate::message::Message;
use crate::names::{Destination, DestinationKind};

pub(crate) const SOLE_CONNECTION: &str = "sole-connection-for-container";
pub(crate) const DELAYED_DELIVERY: &str = "DELAYED_DELIVERY";
pub(crate) const SHARED_SUBSCRIPTIONS: &str = "SHARED-SUBS";
/// The connection property `product` of a nookmq server.
pub(crate) const NOOKMQ_PRODUCT: &str = "nookmq";
/// The connection capability for the embedded broker's behaviour and for exact errors.
pub(crate) const EXTENSIONS: &str = "nookmq:extensions-1";
/// Open property: whether the broker stores persistent messages.
pub(crate) const HAS_STORE: &str = "nookmq:has-store";
/// Open property: whether an embedded session may send a persistent message.
pub(crate) const ACCEPTS_PERSISTENT: &str = "nookmq:accepts-persistent";

const DEFAULT_PREFETCH: u16 = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Product {
    Artemis,
    Classic,
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PeerCapabilities {
    pub product: Product,
    /// The peer supports every header of the embedded broker.
    pub is_nookmq: bool,
    /// The peer is a nookmq server without a store.
    pub is_in_memory: bool,
    /// The peer is a nookmq server whose broker rejects persistent messages.
    pub rejects_persistent: bool,
    pub supports_delay: bool,
    pub supports_shared_subscriptions: bool,
    /// The maximum number of messages that a consumer prefetches.
    pub prefetch: u16,
}

impl PeerCapabilities {
    pub(crate) fn from_open(
        open: &Open,
        prefetch: Option<u16>,
        has_classic_scheduler: bool,
    ) -> Self {
        let properties = open.properties.as_ref();
        let product_name = properties.and_then(|fields| fields.get(&Symbol::from("product")));
        let product = match product_name {
            Some(Value::String(name)) if name.contains("artemis") => Product::Artemis,
            Some(Value::String(name)) if name == "ActiveMQ" => Product::Classic,
            _ => Product::Other,
        };
        let is_offered = |capability| {
            let mut offered = open.offered_capabilities.iter().flat_map(|array| &array.0);
            offered.any(|offered| offered.0 == capability)
        };
        let is_nookmq = matches!(product_name, Some(Value::String(name)) if name == NOOKMQ_PRODUCT)
            && is_offered(EXTENSIONS);
        let is_false = |key| {
            properties.and_then(|fields| fields.get(&Symbol::from(key)))
                == Some(&Value::Bool(false))
        };
        Self {
            product,
            is_nookmq,
            is_in_memory: is_false(HAS_STORE),
            rejects_persistent: is_false(ACCEPTS_PERSISTENT),
            supports_delay: is_offered(DELAYED_DELIVERY)
                && (product != Product::Classic || has_classic_scheduler),
            supports_shared_subscriptions: is_offered(SHARED_SUBSCRIPTIONS),
            // Classic can neither requeue prefetched messages nor preserve their order on rollback.
            // On a nookmq server, prefetch would make a consumer differ from an embedded one.
            prefetch: prefetch.unwrap_or(if product == Product::Classic || is_nookmq {
                0
            } else {
                DEFAULT_PREFETCH
            }),
        }
    }

    /// ActiveMQ Classic distinguishes queues from topics by address prefix, not by capability.
    fn get_address_prefixes(self) -> &'static [(DestinationKind, &'static str)] {
        match self.product {
            Product::Classic => {
                &[(DestinationKind::Queue, "queue://"), (DestinationKind::Topic, "topic://")]
            }
            Product::Artemis | Product::Other => &[],
        }
    }

    pub(crate) fn format_address(self, destination: &Destination) -> String {
        let prefix =
            self.get_address_prefixes().iter().find(|(kind, _)| *kind == destination.kind());
        [prefix.map_or("", |(_, prefix)| prefix), destination.name()].concat()
    }

    /// Splits `address` into the destination kind that its prefix indicates, if any, and the name.
    pub(crate) fn split_address(self, address: &str) -> (Option<DestinationKind>, &str) {
        let mut prefixes = self.get_address_prefixes().iter();
        let prefixed =
            prefixes.find_map(|(kind, prefix)| Some((Some(*kind), address.strip_prefix(prefix)?)));
        prefixed.unwrap_or((None, address))
    }

    /// Returns `Error::Unsupported` if `message` uses a feature that the peer would ignore.
    pub(crate) fn validate_message(
        self,
        message: &Message,
        destination: &Destination,
        transacted: bool,
    ) -> Result<(), Error> {
        let (has_key, is_topic) = (message.duplicate_key().is_some(), destination.is_topic());
        Err(create_unsupported_error(if !message.content_type().is_none_or(str::is_ascii) {
            "content_type must contain only ASCII characters in AMQP"
        } else if self.is_nookmq {
            return Ok(());
        } else if message.unit_of_order().is_some() {
            "unit_of_order is not supported by remote brokers other than nookmq; the closest \
             feature is a message group"
        } else if has_key && self.product != Product::Artemis {
            "duplicate_key is not supported by this broker; ActiveMQ Artemis supports it"
        } else if has_key && transacted {
            "duplicate_key in a transaction: Artemis would discard the transaction on one \
                 duplicate"
        } else if message.delay_millis() > 0 && is_topic && self.product == Product::Classic {
            "a delay on a topic: ActiveMQ Classic would select the subscribers at the \
                 delivery time instead of the send time"
        } else if message.delay_millis() == 0 || self.supports_delay {
            return Ok(());
        } else if self.product == Product::Classic {
            "ActiveMQ Classic ignores a delay unless its scheduler is on; if it is, add \
             classic_scheduler=true to the URL"
        } else {
            "this broker does not support delayed delivery"
        }))
    }
}

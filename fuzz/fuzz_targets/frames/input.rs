//! The structure of the input. A `u8` that refers to a link, a delivery, a transaction or a name is
//! an index modulo the number of candidates.

use arbitrary::Arbitrary;
use fe2o3_amqp_types::definitions::{self, AmqpError, Fields, Role, SenderSettleMode};
use fe2o3_amqp_types::messaging::{
    Accepted, DistributionMode, Header, Modified, Outcome, Properties, Rejected, Released, Source,
    Target, TerminusDurability, TerminusExpiryPolicy,
};
use fe2o3_amqp_types::performatives::Attach;
use fe2o3_amqp_types::transaction::Coordinator;
use serde_amqp::Value;
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;
use serde_amqp::primitives::{Array, OrderedMap, Symbol, Timestamp};

use crate::common::{
    AMQP_VALUE_SECTION, Mutation, create_attach, encode_section, encode_value, select_text,
};

pub const ADDRESSES: [&str; 5] = ["a", "b", "DLQ.b", ">", ""];
const CAPABILITIES: [&str; 8] = [
    "topic",
    "temporary-queue",
    "temporary-topic",
    "shared",
    "global",
    "queue",
    "nookmq:extensions-1",
    "sole-connection-for-container",
];
const LINK_KEYS: [&str; 5] = [
    "nookmq:exclusive",
    "nookmq:multiple-in-flight",
    "nookmq:session",
    "nookmq:subscription",
    "nookmq:status",
];
const OUTCOME_KEYS: [&str; 3] =
    ["x-opt-nookmq-retry-after", "x-opt-nookmq-interrupted", "x-opt-nookmq-retain-unit"];
const ANNOTATION_KEYS: [&str; 8] = [
    "x-opt-jms-msg-type",
    "x-opt-jms-dest",
    "x-opt-jms-reply-to",
    "x-opt-delivery-time",
    "x-opt-delivery-delay",
    "x-opt-nookmq-delay-nanos",
    "x-opt-nookmq-transaction",
    "x-opt-nookmq-dead-letter",
];
const PROPERTY_KEYS: [&str; 5] =
    ["JMS_BEA_UnitOfOrder", "_AMQ_DUPL_ID", "JMSXUserID", "JMSXGroupSeq", "x"];
const TEXTS: [&str; 6] = ["x", "x = 1", "never-started", "started", "stopped", "closed"];
const SELECTOR_FILTER: u64 = 0x0000_468c_0000_0004;
const NO_LOCAL_FILTER: u64 = 0x0000_468c_0000_0003;

#[derive(Arbitrary, Debug)]
pub struct Input<'a> {
    pub options: [OpenOptions; 2],
    /// Each operation has the index of its client.
    #[arbitrary(with = read_operations)]
    pub operations: Vec<(bool, Operation<'a>)>,
}

/// Reads until the input ends. A derived `Vec` would end at the first even byte between items.
fn read_operations<'a>(
    input: &mut arbitrary::Unstructured<'a>,
) -> arbitrary::Result<Vec<(bool, Operation<'a>)>> {
    std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary())).collect()
}

#[derive(Arbitrary, Debug)]
pub struct OpenOptions {
    pub capabilities: [Option<u8>; 2],
    pub is_jms_client: bool,
    pub has_small_frames: bool,
    pub idle_timeout_millis: Option<u16>,
}

#[derive(Arbitrary, Debug)]
pub enum Operation<'a> {
    Frame(Frame<'a>),
    PipelinedFrames([Frame<'a>; 3]),
    /// A frame after which no executor runs before the next operation.
    UnprocessedFrame(Frame<'a>),
    CorruptFrame(Frame<'a>, Mutation),
    Control(Control<'a>),
}

#[derive(Arbitrary, Debug)]
pub enum Control<'a> {
    AdvanceSeconds(u8),
    DropSocket,
    ShutDown,
    WriteBytes(&'a [u8]),
}

#[derive(Arbitrary, Debug)]
pub enum Frame<'a> {
    Attach {
        name: u8,
        link: LinkSpec<'a>,
    },
    Flow {
        link: u8,
        credit: u8,
        drain: bool,
        echo: bool,
        properties: Entries<'a>,
    },
    SessionFlow {
        incoming_window: u8,
        echo: bool,
    },
    Send {
        link: u8,
        transaction: Option<u8>,
        is_settled: bool,
        message: MessageSpec<'a>,
    },
    /// A message in two frames, of which the second may be missing or may abort the message.
    SplitSend {
        link: u8,
        message: MessageSpec<'a>,
        is_complete: bool,
        is_aborted: bool,
    },
    CancelSend {
        age: u8,
    },
    Settle {
        age: u8,
        count: u8,
        state: StateSpec<'a>,
        is_settled: bool,
        is_batchable: bool,
    },
    Declare,
    Discharge {
        transaction: u8,
        fail: bool,
    },
    Detach {
        link: u8,
        is_closed: bool,
        has_error: bool,
    },
    Connection(ConnectionFrame<'a>),
}

#[derive(Arbitrary, Debug)]
pub enum ConnectionFrame<'a> {
    /// Ends the session and begins another on its channel.
    ReplaceSession {
        has_error: bool,
    },
    /// Begins a session on the next channel, and leaves the current one open.
    AddSession,
    Close {
        has_error: bool,
    },
    Body(&'a [u8]),
}

#[derive(Arbitrary, Debug)]
pub enum LinkSpec<'a> {
    Sender(TerminusSpec),
    Receiver {
        terminus: TerminusSpec,
        is_durable: bool,
        is_browser: bool,
        is_presettled: bool,
        is_no_local: bool,
        selector: Option<Scalar<'a>>,
        properties: Entries<'a>,
    },
    Coordinator,
    /// A receiver without a source, which looks up a durable subscription.
    Subscription,
}

#[derive(Arbitrary, Debug)]
pub struct TerminusSpec {
    /// The candidates are the addresses that the client knows, and then none.
    address: u8,
    capabilities: [Option<u8>; 2],
    is_dynamic: bool,
}

#[derive(Arbitrary, Debug)]
pub struct StateSpec<'a> {
    pub transaction: Option<u8>,
    pub outcome: OutcomeSpec<'a>,
}

#[derive(Arbitrary, Debug)]
pub enum OutcomeSpec<'a> {
    Accepted,
    Released,
    Rejected,
    Modified { delivery_failed: bool, annotations: Entries<'a> },
    None,
}

#[derive(Arbitrary, Debug)]
pub enum MessageSpec<'a> {
    Text,
    Sections {
        header: Option<(bool, u8, Option<u32>)>,
        annotations: Entries<'a>,
        /// The address and the group.
        properties: Option<(u8, Option<u8>)>,
        application_properties: Entries<'a>,
        body: Scalar<'a>,
        mutation: Option<Mutation>,
    },
    /// A section's descriptor minus 0x70, and its content.
    RawSection(u8, &'a [u8]),
}

#[derive(Arbitrary, Debug)]
pub enum Scalar<'a> {
    KnownText(u8),
    Bool(bool),
    Byte(i8),
    Int(i32),
    Long(i64),
    Ulong(u64),
    Timestamp(i64),
    Text(&'a str),
    Binary(&'a [u8]),
    RepeatedText(u16),
}

/// The entries of a map, each with the index of its key.
#[derive(Arbitrary, Debug, Default)]
pub struct Entries<'a>([Option<(u8, Scalar<'a>)>; 2]);

pub fn select_item<T>(items: &[T], index: u8) -> Option<&T> {
    items.get(usize::from(index).checked_rem(items.len())?)
}

pub fn create_capabilities(indexes: [Option<u8>; 2]) -> Option<Array<Symbol>> {
    let names = indexes.into_iter().flatten().map(|index| select_text(&CAPABILITIES, index));
    Some(Array(names.map(Symbol::from).collect())).filter(|array| !array.0.is_empty())
}

pub fn create_error(has_error: bool) -> Option<definitions::Error> {
    has_error.then(|| definitions::Error::new(AmqpError::InternalError, None, None))
}

impl Scalar<'_> {
    fn to_value(&self) -> Value {
        match *self {
            Self::KnownText(index) => select_text(&TEXTS, index).into(),
            Self::Bool(value) => value.into(),
            Self::Byte(value) => value.into(),
            Self::Int(value) => value.into(),
            Self::Long(value) => value.into(),
            Self::Ulong(value) => value.into(),
            Self::Timestamp(millis) => Timestamp::from_milliseconds(millis).into(),
            Self::Text(text) => text.into(),
            Self::Binary(bytes) => Value::Binary(bytes.to_vec().into()),
            Self::RepeatedText(len) => "x".repeat(usize::from(len % 5000)).into(),
        }
    }
}

impl Entries<'_> {
    fn to_map<K>(&self, keys: &[&'static str]) -> Option<OrderedMap<K, Value>>
    where
        K: From<&'static str> + std::hash::Hash + Eq,
    {
        let entries = self.0.iter().flatten();
        let entries =
            entries.map(|(key, value)| (select_text(keys, *key).into(), value.to_value()));
        self.0.iter().any(Option::is_some).then(|| entries.collect())
    }

    pub fn to_link_properties(&self) -> Option<Fields> {
        self.to_map(&LINK_KEYS)
    }
}

impl TerminusSpec {
    pub const FIRST_QUEUE: Self = Self { address: 0, capabilities: [None; 2], is_dynamic: false };

    fn select_address(&self, addresses: &[String]) -> Option<String> {
        addresses.get(usize::from(self.address) % (addresses.len() + 1)).cloned()
    }
}

impl LinkSpec<'_> {
    pub fn to_attach(&self, addresses: &[String]) -> Attach {
        match self {
            Self::Coordinator => create_attach(Role::Sender, None, Coordinator::new(None).into()),
            Self::Subscription => create_attach(Role::Receiver, None, Target::default().into()),
            Self::Sender(terminus) => {
                let target = Target {
                    address: terminus.select_address(addresses),
                    dynamic: terminus.is_dynamic,
                    capabilities: create_capabilities(terminus.capabilities),
                    ..Target::default()
                };
                create_attach(Role::Sender, None, target.into())
            }
            Self::Receiver {
                terminus,
                is_durable,
                is_browser,
                is_presettled,
                is_no_local,
                selector,
                properties,
            } => {
                let create_filter = |code: u64, value| {
                    let filter = Described { descriptor: Descriptor::Code(code), value };
                    (Symbol::from(code.to_string()), Value::Described(Box::new(filter)))
                };
                let filters = [
                    selector.as_ref().map(|text| create_filter(SELECTOR_FILTER, text.to_value())),
                    is_no_local.then(|| create_filter(NO_LOCAL_FILTER, Value::Null)),
                ];
                let mut source = Source {
                    address: terminus.select_address(addresses),
                    dynamic: terminus.is_dynamic,
                    capabilities: create_capabilities(terminus.capabilities),
                    distribution_mode: is_browser.then_some(DistributionMode::Copy),
                    filter: Some(filters.into_iter().flatten().collect()),
                    ..Source::default()
                };
                if *is_durable {
                    source.durable = TerminusDurability::UnsettledState;
                    source.expiry_policy = TerminusExpiryPolicy::Never;
                }
                let mut attach =
                    create_attach(Role::Receiver, Some(source), Target::default().into());
                attach.properties = properties.to_link_properties();
                if *is_presettled {
                    attach.snd_settle_mode = SenderSettleMode::Settled;
                }
                attach
            }
        }
    }
}

impl OutcomeSpec<'_> {
    pub fn to_outcome(&self) -> Option<Outcome> {
        Some(match self {
            Self::Accepted => Outcome::Accepted(Accepted {}),
            Self::Released => Outcome::Released(Released {}),
            Self::Rejected => Outcome::Rejected(Rejected { error: create_error(true) }),
            Self::Modified { delivery_failed, annotations } => Outcome::Modified(Modified {
                delivery_failed: Some(*delivery_failed),
                undeliverable_here: None,
                message_annotations: annotations.to_map(&OUTCOME_KEYS),
            }),
            Self::None => return None,
        })
    }
}

impl MessageSpec<'_> {
    pub fn encode_payload(&self, addresses: &[String]) -> Vec<u8> {
        match self {
            Self::Text => encode_section(AMQP_VALUE_SECTION, &"text"),
            Self::RawSection(code, content) => [&[0, 0x53, 0x70 + code % 9], *content].concat(),
            Self::Sections {
                header,
                annotations,
                properties,
                application_properties,
                body,
                mutation,
            } => {
                let header = header.map(|(durable, priority, ttl)| {
                    let priority = priority.into();
                    encode_value(&Header { durable, priority, ttl, ..Header::default() })
                });
                let properties = properties.map(|(address, group)| {
                    encode_value(&Properties {
                        to: select_item(addresses, address).cloned(),
                        group_id: group.map(|group| select_text(&TEXTS, group).to_owned()),
                        ..Properties::default()
                    })
                });
                let annotations = annotations.to_map::<Symbol>(&ANNOTATION_KEYS);
                let application_properties =
                    application_properties.to_map::<String>(&PROPERTY_KEYS);
                let sections = [
                    header,
                    annotations.map(|map| encode_section(0x72, &map)),
                    properties,
                    application_properties.map(|map| encode_section(0x74, &map)),
                    Some(encode_section(AMQP_VALUE_SECTION, &body.to_value())),
                ];
                let mut payload: Vec<_> = sections.into_iter().flatten().flatten().collect();
                if let Some(mutation) = mutation {
                    mutation.apply_to(&mut payload);
                }
                payload
            }
        }
    }
}

//! The server's side of the mapping, which delivers the bare message as its sender encoded it.

use std::borrow::Cow;
use std::time::Duration;

use fe2o3_amqp_types::messaging::Header;
use serde_amqp::primitives::BinaryRef;
use serde_amqp::serde::Serialize;

use super::body_template::write_template;
use super::decode::{Sections, decode_jms_value, get_annotated_kind};
use super::encode::{MessageEncoder, create_header, write_descriptor, write_map_section};
use super::retained::{RetainedSections, iterate_entries, parse_section};
use super::{REPLY_TO_KIND, USER_ID, get_kind_index, section};
use crate::amqp::codec::capabilities::PeerCapabilities;
use crate::amqp::codec::compound::{LIST32, write_compound};
use crate::amqp::codec::errors::create_malformed_error;
use crate::amqp::codec::validate::ValidatedValue;
use crate::amqp::codec::value::write_value;
use crate::error::Error;
use crate::message::{DeliveryMode, Message, Value};
use crate::names::{Destination, DestinationKind, IdGenerator};

// Indexes of fields in the properties section.
const USER_ID_FIELD: usize = 1;
const EXPIRY_TIME_FIELD: usize = 8;

/// The link and the broker on which a message arrives.
pub(crate) struct IncomingContext<'a> {
    /// The link's target. With `None`, the message's `to` address selects the destination.
    pub target: Option<&'a Destination>,
    /// The authenticated user, which replaces any user that the message names. `None` removes
    /// that user.
    pub user: Option<&'a str>,
    pub now_millis: u64,
    pub max_properties: usize,
    /// Without a store, a durable message becomes non-persistent.
    pub has_store: bool,
    /// Assigns an id to a message that has none.
    pub id_generator: &'a IdGenerator,
    /// Returns the existing temporary destination with a name.
    pub find_temporary: &'a dyn Fn(&str) -> Option<Destination>,
}

fn get_server_capabilities() -> PeerCapabilities {
    PeerCapabilities { is_nookmq: true, ..PeerCapabilities::default() }
}

/// Decodes a message that a client sent to the server, and sets its send headers.
pub(crate) fn decode_incoming_message(
    bytes: &[u8],
    context: &IncomingContext<'_>,
) -> Result<Message, Error> {
    let mut sections = Sections::decode_from(bytes)?;
    if !sections.is_well_formed {
        return Err(create_malformed_error(
            "a message's sections are repeated, out of order, or have the wrong type",
        ));
    }
    let destination = match context.target {
        Some(target) => Cow::Borrowed(target),
        None => Cow::Owned(resolve_relay_destination(&sections)?),
    };
    let mut message =
        sections.decode_content(&destination, get_server_capabilities(), context.max_properties)?;
    // A client without JMS names its temporary reply destination by the address alone.
    if let Some(reply_to) = message.reply_to()
        && sections.annotations.reply_to_kind.is_none()
        && let Some(temporary) = (context.find_temporary)(reply_to.name())
    {
        message = message.with_reply_to(temporary);
    }
    message.get_send_options()?;
    let has_claimed_user = message.property(USER_ID).is_some();
    match context.user {
        Some(user) => message.set_property(USER_ID, user),
        None if has_claimed_user => message.remove_property(USER_ID),
        None => {}
    }
    let now_millis = context.now_millis;
    let mut headers = sections.create_send_headers(&destination, now_millis, now_millis);
    headers.id.get_or_insert_with(|| context.id_generator.generate_message_id());
    if !context.has_store {
        headers.mode = DeliveryMode::NonPersistent;
    }
    // A relative delay starts on arrival, so it does not depend on the client's clock.
    let mut elapsed_delay = Duration::ZERO;
    match sections.annotations.relative_delay {
        Some(delay) => headers.delay = delay,
        None => elapsed_delay = Duration::from_millis(now_millis.saturating_sub(headers.timestamp)),
    }
    message.set_send_headers(headers);
    message.set_elapsed_delay(elapsed_delay);
    if let Some(transaction) = sections.annotations.transaction {
        message.set_producer_transaction(transaction);
    }
    retain_sections(&mut message, &sections, context.user, has_claimed_user);
    Ok(message)
}

fn resolve_relay_destination(sections: &Sections<'_>) -> Result<Destination, Error> {
    let Some(address) = &sections.properties.to else {
        return Err(Error::invalid_name(
            "",
            "a message on a link without a target needs a `to` address",
        ));
    };
    let kind = get_annotated_kind(sections.annotations.destination_kind);
    Ok(Destination::new_validated(kind.unwrap_or(DestinationKind::Queue), address)?)
}

fn retain_sections(
    message: &mut Message,
    sections: &Sections<'_>,
    user: Option<&str>,
    has_claimed_user: bool,
) {
    let mut body_template = Vec::new();
    let contents = sections.body.iter().filter_map(|(_, section)| section.get_content());
    write_template(&mut body_template, sections.encoded_body, contents, message.body());
    let mut retained = RetainedSections { body_template: &body_template, ..sections.encoded };
    let mut properties = Vec::new();
    let mut application_properties = Vec::new();
    if user.is_some() || has_claimed_user {
        // JMS clients read JMSXUserID from `user-id` if that field is present.
        if sections
            .properties
            .user_id
            .as_ref()
            .is_some_and(|id| Some(&id[..]) != user.map(str::as_bytes))
        {
            let user_id = user.map(|user| BinaryRef(user.as_bytes()));
            write_replaced_field(&mut properties, retained.properties, USER_ID_FIELD, &user_id);
            retained.properties = &properties;
        }
        write_map_section(
            &mut application_properties,
            section::APPLICATION_PROPERTIES,
            iterate_entries(retained.application_properties)
                .filter(|(name, _)| name.as_str() != Some(USER_ID)),
            user.map(|user| (USER_ID, Value::from(user))),
        );
        retained.application_properties = &application_properties;
    }
    message.set_amqp_sections(retained.to_amqp_sections());
}

/// Appends the sections of a delivery at Unix time `now_millis` to `output`.
pub(crate) fn encode_delivery(message: &Message, now_millis: u64, output: &mut Vec<u8>) {
    let destination = message.destination().expect("a delivered message has been sent");
    let encoder =
        MessageEncoder::new(message, destination, message.reply_to(), get_server_capabilities());
    let is_resent = message.amqp_sections().is_some_and(|sections| sections.is_resent);
    let original = if is_resent { None } else { encoder.retained };
    let header = Header {
        durable: message.is_persistent() || original.is_some_and(|original| original.is_durable),
        delivery_count: message.delivery_count().saturating_sub(1),
        ..create_header(message, now_millis)
    };
    output.reserve(encoder.estimate_size());
    write_value(output, &header);
    let Some(original) = original else {
        return encoder.write_sections(output);
    };
    // The sender may have omitted this kind, which the consumer cannot infer from the address.
    let reply_to_kind = match message.reply_to() {
        Some(reply_to) if reply_to.is_temporary() => {
            Some((REPLY_TO_KIND, Some(get_kind_index(reply_to.kind()) as i8)))
        }
        _ => None,
    };
    encoder.write_annotations(output, reply_to_kind.as_slice());
    // A client would discard a dead letter or a redriven message that shows its former expiry.
    if message.expiration_millis() == 0 && has_expiry_time(original.properties) {
        write_replaced_field(output, original.properties, EXPIRY_TIME_FIELD, &());
    } else {
        output.extend(original.properties);
    }
    if message.dead_letter_info().is_some() {
        let additions: Vec<_> = message.dead_letter_properties().collect();
        let entries = iterate_entries(original.application_properties)
            .filter(|(name, _)| additions.iter().all(|(added, _)| name.as_str() != Some(added)));
        write_map_section(output, section::APPLICATION_PROPERTIES, entries, additions.clone());
    } else {
        output.extend(original.application_properties);
    }
    encoder.write_body(output);
    output.extend(original.footer);
}

fn iterate_fields(properties: &[u8]) -> impl Iterator<Item = ValidatedValue<'_>> {
    parse_section(properties)
        .and_then(|section| section.get_content()?.as_list())
        .into_iter()
        .flatten()
}

fn has_expiry_time(properties: &[u8]) -> bool {
    let field = iterate_fields(properties).nth(EXPIRY_TIME_FIELD);
    matches!(field.and_then(decode_jms_value), Some(Value::Long(1..)))
}

/// Appends the section `properties` with `replacement` as the field at `replaced_index`.
fn write_replaced_field(
    output: &mut Vec<u8>,
    properties: &[u8],
    replaced_index: usize,
    replacement: &impl Serialize,
) {
    write_descriptor(output, section::PROPERTIES);
    write_compound(output, LIST32, |items| {
        for (index, field) in iterate_fields(properties).enumerate() {
            if index == replaced_index {
                write_value(items.begin_item(), replacement);
            } else {
                items.begin_item().extend(field.bytes());
            }
        }
    });
}

//! The layout of the [`AmqpSections`] that the server retains. `docs/store-format.md` describes it.

use crate::amqp::codec::validate::{ValidatedValue, split_validated_value};
use crate::message::AmqpSections;
use crate::util::varint::{ByteReader, ByteWriter};

/// Each section is a complete encoded value, or is empty if the sender omitted it.
#[derive(Clone, Copy, Default)]
pub(super) struct RetainedSections<'a> {
    /// The sender's `durable` flag, which an in-memory broker reports although it stores nothing.
    pub is_durable: bool,
    pub annotations: &'a [u8],
    pub properties: &'a [u8],
    pub application_properties: &'a [u8],
    pub footer: &'a [u8],
    pub body_template: &'a [u8],
}

impl<'a> RetainedSections<'a> {
    pub(super) fn read_from(sections: &'a AmqpSections) -> Option<Self> {
        let mut input = ByteReader(&sections.bytes);
        Some(Self {
            is_durable: input.read_byte()? != 0,
            annotations: input.read_length_prefixed()?,
            properties: input.read_length_prefixed()?,
            application_properties: input.read_length_prefixed()?,
            footer: input.read_length_prefixed()?,
            body_template: input.read_length_prefixed()?,
        })
    }

    #[cfg_attr(not(feature = "server"), allow(dead_code, reason = "only the server uses it"))]
    pub(super) fn to_amqp_sections(self) -> AmqpSections {
        let fields = [
            self.annotations,
            self.properties,
            self.application_properties,
            self.footer,
            self.body_template,
        ];
        let mut output = smallvec::SmallVec::<u8, 512>::new();
        output.write_byte(self.is_durable.into());
        for field in fields {
            output.write_length_prefixed(field);
        }
        AmqpSections::new(&output, false)
    }
}

/// Returns `None` for an omitted section.
pub(super) fn parse_section(mut bytes: &[u8]) -> Option<ValidatedValue<'_>> {
    if bytes.is_empty() {
        return None;
    }
    split_validated_value(&mut bytes).ok()
}

/// Iterates over the entries of a section that contains a map.
pub(super) fn iterate_entries(
    section: &[u8],
) -> impl Iterator<Item = (ValidatedValue<'_>, ValidatedValue<'_>)> {
    parse_section(section).and_then(|section| section.get_content()?.as_map()).into_iter().flatten()
}

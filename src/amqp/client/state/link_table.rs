//! The links of a connection.

use slab::Slab;

use super::link::{ClientLink, LinkKind, LinkState};
use super::receiver::Receiver;
use super::sender::Sender;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LinkKey {
    pub(super) index: usize,
    pub(super) serial: u64,
}

#[derive(Default)]
pub(super) struct LinkTable {
    pub table: Slab<ClientLink>,
}

impl LinkTable {
    pub(super) fn get(&self, id: LinkKey) -> Option<&ClientLink> {
        let link = self.table.get(id.index)?;
        (link.serial == id.serial).then_some(link)
    }

    pub(super) fn get_mut(&mut self, id: LinkKey) -> Option<&mut ClientLink> {
        let link = self.table.get_mut(id.index)?;
        (link.serial == id.serial).then_some(link)
    }

    pub(super) fn get_receiver_mut(&mut self, id: LinkKey) -> Option<&mut Receiver> {
        match &mut self.get_mut(id)?.kind {
            LinkKind::Receiver(receiver) => Some(receiver),
            _ => None,
        }
    }

    pub(super) fn get_sender_mut(&mut self, id: LinkKey) -> Option<&mut Sender> {
        match &mut self.get_mut(id)?.kind {
            LinkKind::Sender(sender) => Some(sender),
            _ => None,
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &ClientLink> {
        self.table.iter().map(|(_, link)| link)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut ClientLink> {
        self.table.iter_mut().map(|(_, link)| link)
    }

    pub(super) fn collect_ids(&self) -> Vec<LinkKey> {
        self.table.iter().map(|(index, link)| LinkKey { index, serial: link.serial }).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Returns the link if attachment `generation`, and so its deliveries, are still valid.
    pub(super) fn get_attached(&mut self, id: LinkKey, generation: u32) -> Option<&mut ClientLink> {
        self.get_mut(id)
            .filter(|link| link.generation == generation && link.state == LinkState::Attached)
    }
}

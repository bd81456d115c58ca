//! A link on which a client reads a queue without consuming it.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use super::client::RemoteClient;
use super::responder::Responder;
use crate::amqp::protocol::LinkId;
use crate::broker::engine::QueueBrowser;
use crate::error::Result;
use crate::message::Message;
use crate::runtime::Oneshot;

/// One job reads up to this many messages, or until their size exceeds `MAX_PAGE_BYTES`.
const MAX_PAGE_MESSAGES: usize = 128;
const MAX_PAGE_BYTES: usize = 1 << 20;

/// The next messages, and the browser unless it has reached the end.
struct BrowsedPage {
    messages: VecDeque<Message>,
    browser: Option<Box<QueueBrowser>>,
}

pub(super) struct BrowserLink {
    link: LinkId,
    page: BrowsedPage,
    pending_page: Option<Oneshot<Result<BrowsedPage>>>,
    is_presettled: bool,
}

impl BrowserLink {
    pub(super) fn new(link: LinkId, browser: QueueBrowser, is_presettled: bool) -> Self {
        let page = BrowsedPage { messages: VecDeque::new(), browser: Some(Box::new(browser)) };
        Self { link, page, pending_page: None, is_presettled }
    }

    /// Sends messages for as long as the link has credit. A drain completes only at the end.
    pub(super) fn poll_deliveries(
        &mut self,
        client: &mut RemoteClient,
        responder: &mut Responder,
        waker: &Waker,
    ) -> Result<()> {
        while responder.is_link_writable(self.link) {
            if let Some(pending_page) = &self.pending_page {
                let Poll::Ready(page) = pending_page.poll_take(waker) else { break };
                self.pending_page = None;
                self.page = page?;
            } else if let Some(message) = self.page.messages.pop_front() {
                client.send_message(self.link, &message, self.is_presettled, responder);
            } else if let Some(browser) = self.page.browser.take() {
                let max_count =
                    MAX_PAGE_MESSAGES.min(responder.endpoint.get_credit(self.link) as usize);
                let page = self.pending_page.insert(Oneshot::new()).clone();
                client
                    .context
                    .browse_executor
                    .spawn_job(move || page.send(read_page(browser, max_count)));
            } else {
                responder.endpoint.complete_drain(self.link);
                break;
            }
        }
        Ok(())
    }
}

fn read_page(mut browser: Box<QueueBrowser>, max_count: usize) -> Result<BrowsedPage> {
    let mut messages = VecDeque::new();
    let mut size = 0;
    while messages.len() < max_count && size < MAX_PAGE_BYTES {
        match browser.read_next_message() {
            Ok(Some(message)) => size += messages.push_back_mut(message).size(),
            Ok(None) => return Ok(BrowsedPage { messages, browser: None }),
            // A corrupt message must not hide those after it.
            Err(error) if error.is_message_corruption() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(BrowsedPage { messages, browser: Some(browser) })
}

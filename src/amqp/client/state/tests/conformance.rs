//! Tests of AMQP 1.0 requirements that real brokers rarely exercise.

use fe2o3_amqp_types::definitions::{self, AmqpError, SenderSettleMode};
use fe2o3_amqp_types::messaging::{
    Accepted, DistributionMode, Outcome as AmqpOutcome, Rejected, Source, TerminusDurability,
    TerminusExpiryPolicy,
};
use fe2o3_amqp_types::performatives::Close;

use super::*;
use crate::amqp::client::state::terminus::Subscription;
use crate::amqp::codec::value::create_symbol_array;

fn create_durable_terminus(name: &str) -> Terminus {
    Terminus::Source(Selection {
        destination: Destination::new_unchecked(DestinationKind::Topic, "t"),
        subscription: Some(Subscription {
            name: name.to_owned(),
            durable: true,
            shared: false,
            global: false,
        }),
        ..create_selection()
    })
}

impl MockBroker {
    /// Returns the channel and the `more` flag of each transfer frame.
    fn receive_transfers(&mut self) -> Vec<(u16, bool)> {
        let transfers = self.receive_frames().into_iter().filter_map(|output| match output {
            (channel, Performative::Transfer(transfer)) => Some((channel, transfer.more)),
            _ => None,
        });
        transfers.collect()
    }

    fn exchange_flow(&mut self, flow: Flow) -> Flow {
        self.receive_frames();
        self.send_frame(0, Performative::Flow(flow), &[]);
        match self.receive_frames().pop() {
            Some((0, Performative::Flow(response))) => response,
            other => panic!("{other:?}"),
        }
    }

    fn open_waiting_consumer(&mut self) -> LinkKey {
        let link = self.open_consumer(Terminus::Source(create_selection()));
        let _ = (self.client).poll_message(link, 0, Waker::noop(), ReceiveMode::Blocking);
        link
    }
}

#[test]
fn rollback_waits_for_partially_sent_message() {
    let mut broker = MockBroker::new();
    let (link, _) = broker.client.open_link(Terminus::Target(create_queue()), None).unwrap();
    let sender = broker.accept_attach(2, 100, |_| {});
    let session = broker.client.open_session().unwrap();
    let batch = SessionBatch {
        sends: [1, MIB, 1].map(|size| (link, vec![0; size])).into(),
        ..SessionBatch::default()
    };
    let commit_result = broker.client.apply_batch(session, batch);
    let coordinator = broker.accept_declare(100);
    assert_eq!(broker.receive_transfers().last(), Some(&(sender, true)));

    broker.send_disposition(sender, 0, DeliveryState::Rejected(Rejected { error: None }));
    assert!(matches!(commit_result.get_result(), Some(Err(CommitError::RolledBack(_)))));
    broker.client.close_session(session);
    assert!(broker.receive_frames().is_empty());
    broker.send_flow(sender, 100, 0, 100);
    assert_eq!(broker.receive_transfers(), [(sender, false), (coordinator, false)]);
}

#[test]
fn drain_sends_queued_messages_before_discarding_credit() {
    let mut broker = MockBroker::new();
    let (link, _) = broker.client.open_link(Terminus::Target(create_queue()), None).unwrap();
    broker.accept_attach(100, 0, |_| {});
    broker.client.send_payload(link, SendRequest::new(vec![0])).unwrap();
    broker.send_frame(0, Performative::Flow(Flow { drain: true, ..create_flow(100, 0, 5) }), &[]);
    let [(_, Performative::Transfer(_)), (_, Performative::Flow(end))] =
        &broker.receive_frames()[..]
    else {
        panic!("expected a transfer and a drain response");
    };
    assert_eq!((end.delivery_count, end.link_credit), (Some(5), Some(0)));
    broker.client.manager.advance(link);
    assert!(broker.receive_frames().is_empty());
}

#[test]
fn session_flow_echo_has_peer_transfer_id() {
    let mut broker = MockBroker::new();
    broker.open_consumer(Terminus::Source(create_selection()));
    let response = broker.exchange_flow(Flow {
        handle: None,
        delivery_count: None,
        link_credit: None,
        next_outgoing_id: 7,
        echo: true,
        ..create_flow(100, 0, 0)
    });
    assert_eq!((response.handle, response.link_credit, response.echo), (None, None, false));
    assert_eq!(response.next_incoming_id, Some(7));
}

#[test]
fn temporary_destination_link_responds_to_echo_and_drain() {
    let mut broker = MockBroker::new();
    let temporary = Terminus::Temporary(DestinationKind::TemporaryQueue);
    broker.client.open_link(temporary, None).unwrap();
    broker.accept_attach(100, 5, |attach| {
        if let Some(TargetArchetype::Target(target)) = attach.target.as_deref_mut() {
            target.address = Some("made".to_owned());
        }
    });
    for (drain, expected) in [(false, (0, 5)), (true, (5, 0))] {
        let response = broker.exchange_flow(Flow { drain, echo: !drain, ..create_flow(100, 0, 5) });
        assert_eq!(response.delivery_count.zip(response.link_credit), Some(expected));
    }
}

#[test]
fn attach_response_with_weaker_guarantees_is_unsupported() {
    fn source(attach: &mut Attach) -> &mut Source {
        attach.source.as_mut().unwrap()
    }
    let attach_link = |terminus, modify: fn(&mut Attach)| {
        let mut broker = MockBroker::new();
        let (_, opened) = broker.client.open_link(terminus, None).unwrap();
        broker.accept_attach(100, 0, modify);
        opened.get_result().unwrap()
    };
    let assert_unsupported = |terminus, modify| {
        let result = attach_link(terminus, modify);
        assert!(matches!(result, Err(Error::Unsupported(_))), "{result:?}");
    };
    let create_source = || Terminus::Source(create_selection());
    attach_link(create_durable_terminus("d"), |attach| {
        source(attach).durable = TerminusDurability::Configuration
    })
    .unwrap();
    assert_unsupported(create_durable_terminus("d"), |attach| {
        source(attach).durable = TerminusDurability::None
    });
    assert_unsupported(create_durable_terminus("d"), |attach| {
        source(attach).expiry_policy = TerminusExpiryPolicy::ConnectionClose
    });
    assert_unsupported(create_source(), |attach| {
        attach.snd_settle_mode = SenderSettleMode::Settled
    });
    assert_unsupported(create_source(), |attach| attach.snd_settle_mode = SenderSettleMode::Mixed);
    assert_unsupported(create_source(), |attach| {
        source(attach).default_outcome = Some(AmqpOutcome::Accepted(Accepted {}))
    });
    assert_unsupported(create_source(), |attach| {
        source(attach).outcomes = Some(create_symbol_array(["amqp:accepted:list"]))
    });
    assert_unsupported(create_source(), |attach| {
        source(attach).distribution_mode = Some(DistributionMode::Copy)
    });
    assert_unsupported(Terminus::Temporary(DestinationKind::TemporaryQueue), |_| {});
}

#[test]
fn duplicate_link_name_is_rejected() {
    let mut broker = MockBroker::new();
    broker.client.open_link(Terminus::Source(create_selection()), None).unwrap();
    let Some((_, Performative::Attach(attach))) = broker.receive_frames().pop() else {
        panic!("expected an attach frame");
    };
    let (_, opened) = broker.client.open_link(create_durable_terminus(&attach.name), None).unwrap();
    assert!(matches!(opened.get_result(), Some(Err(Error::Unsupported(_)))));
    broker.open_consumer(create_durable_terminus("d"));
    assert!(matches!(
        broker.client.open_link(create_durable_terminus("d"), None),
        Err(Error::InUse { .. })
    ));
}

#[test]
fn link_over_channel_limit_fails_after_failover() {
    let mut broker = MockBroker::new();
    let [_, second] = [(); 2].map(|()| broker.open_consumer(Terminus::Source(create_selection())));
    broker.client.on_disconnected(&Error::TimedOut("a test"));
    broker.connect(Product::Other, 1);
    assert!(broker.receive_frames().iter().all(|(channel, _)| *channel == 0));
    assert!(matches!(broker.client.dequeue_message(second), Err(Error::LimitExceeded { .. })));
}

#[test]
fn long_error_description_fits_minimum_frame_size() {
    let (mut broker, long_text) = (MockBroker::new(), "x".repeat(4096));
    let link = broker.open_consumer(Terminus::Source(create_selection()));
    let key = broker.receive_message(link, 1, ReceiveMode::Blocking);
    let (link, _) = broker.client.open_link(Terminus::Target(create_queue()), None).unwrap();
    let sender = broker.accept_attach(100, 100, |_| {});
    broker.client.send_payload(link, SendRequest::new(vec![0])).unwrap();
    let assert_fits = |broker: &mut MockBroker| {
        let output = broker.client.manager.effects.endpoint.poll_transmit().split().len();
        assert!((1..=frame::MIN_MAX_FRAME_BYTES as usize).contains(&output), "{output}");
    };
    broker.receive_frames();

    broker.client.manager.settle([(key, Outcome::Reject(long_text.clone()))]);
    assert_fits(&mut broker);
    let error = Some(definitions::Error::new(AmqpError::NotAllowed, long_text.clone(), None));
    let unsettled = Disposition {
        role: Role::Receiver,
        first: 0,
        last: None,
        settled: false,
        state: Some(DeliveryState::Rejected(Rejected { error })),
        batchable: false,
    };
    broker.send_frame(sender, Performative::Disposition(unsettled), &[]);
    assert_fits(&mut broker);
    broker.client.write_close_frames(&RemoteError::Malformed(long_text).into());
    assert_fits(&mut broker);
}

#[test]
fn resumed_delivery_is_ignored_and_vendor_format_is_reported() {
    let payload = serde_amqp::to_vec(&AmqpValue("x")).unwrap();
    for (resume, format, errors) in [(true, 0, 0), (false, 0x0123_4500, 1)] {
        let mut broker = MockBroker::new();
        let link = broker.open_waiting_consumer();
        let transfer = Transfer { resume, message_format: Some(format), ..create_transfer(0) };
        broker.send_frame(0, Performative::Transfer(transfer), &payload);
        assert!(broker.client.dequeue_message(link).unwrap().is_none());
        assert_eq!(broker.client.manager.effects.errors.len(), errors);
    }
}

#[test]
fn interleaved_deliveries_on_one_link_are_rejected() {
    let mut broker = MockBroker::new();
    broker.open_waiting_consumer();
    broker.send_frame(
        0,
        Performative::Transfer(Transfer { more: true, ..create_transfer(0) }),
        b"a",
    );
    assert!(broker.try_send_frame(0, Performative::Transfer(create_transfer(1)), b"b").is_err());
}

#[test]
fn second_attach_on_handle_fails_connection() {
    let (mut broker, mut response) = (MockBroker::new(), None);
    broker.client.open_link(Terminus::Target(create_queue()), None).unwrap();
    broker.accept_attach(100, 0, |attach| response = Some(attach.clone()));
    assert!(broker.try_send_frame(0, Performative::Attach(response.unwrap()), &[]).is_err());
}

#[test]
fn empty_array_in_performative_decodes_as_null() {
    for empty in [&b"\xe0\x02\x00\xa3"[..], b"\xf0\0\0\0\x05\0\0\0\0\xb3"] {
        // An open frame with empty locale arrays, followed by capabilities.
        let fields = [b"\x08\xa1\x01b\x40\x40\x40\x40", empty, empty, b"\xa3\x01c"].concat();
        let body = [b"\x02\0\0\0\x00\x53\x10\xc0", &[fields.len() as u8][..], &fields].concat();
        let mut bytes = BytesMut::from(&(4 + body.len() as u32).to_be_bytes()[..]);
        bytes.extend(body);
        let frame = Frame::split_from(&mut bytes, FrameType::Amqp).unwrap().unwrap();
        let Performative::Open(open) = frame.decode_performative().unwrap().0 else {
            panic!("expected an open frame");
        };
        assert!(open.outgoing_locales.is_none());
        assert_eq!(open.offered_capabilities, Some(create_symbol_array(["c"])));
    }
}

#[test]
fn subscription_name_is_reusable_after_rejection_by_close() {
    let mut broker = MockBroker::new();
    let (_, opened) = broker.client.open_link(create_durable_terminus("d"), None).unwrap();
    let error = Some(definitions::Error::new(AmqpError::InternalError, None, None));
    assert!(broker.try_send_frame(0, Performative::Close(Close { error }), &[]).is_err());
    assert!(opened.get_result().unwrap().is_err());
    assert!(broker.client.open_link(create_durable_terminus("d"), None).is_ok());
}

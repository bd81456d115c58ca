//! AMQP URLs and forwarding. The cases that need a remote peer are in the `interop` test target.

use std::time::Duration;

use nookmq::{AckMode, Broker, ConnectionFactory, Error, Forwarder, Message, Policy, Queue};

const TEST_TIMEOUT: Duration = Duration::from_secs(10);

fn create_remote_factory() -> ConnectionFactory {
    let broker = Broker::builder().policy(">", Policy::new().duplicate_window(100));
    ConnectionFactory::new(&broker.accept_persistent(true).in_memory().unwrap())
}

#[test]
fn forwarder_delivers_messages_of_two_devices_with_same_duplicate_key() {
    for allows_repeats in [false, true] {
        let (remote, queue) = (create_remote_factory(), Queue::new("readings").unwrap());
        let consumer =
            remote.create_session(AckMode::Auto).unwrap().create_consumer(&queue).unwrap();
        for device in ["first", "second"] {
            let local = ConnectionFactory::new(&Broker::in_memory());
            let message = Message::text(device).with_duplicate_key("reading-1");
            local.create_session(AckMode::Auto).unwrap().send(&queue, message).unwrap();
            let builder = Forwarder::builder(&local, &queue, &remote, &queue);
            let builder = if allows_repeats { builder.allow_repeats() } else { builder };
            let forwarder = builder.start().unwrap();
            let delivery = consumer.receive_timeout(TEST_TIMEOUT).unwrap();
            assert_eq!(delivery.as_ref().and_then(|delivery| delivery.as_text()), Some(device));
            forwarder.stop();
        }
    }
}

#[test]
fn forwarder_preserves_timestamp_and_expiration() {
    let (remote, queue) = (create_remote_factory(), Queue::new("readings").unwrap());
    let local = ConnectionFactory::new(&Broker::in_memory());
    let session = local.create_session(AckMode::Auto).unwrap();
    session.send(&queue, Message::text("1").with_time_to_live(Duration::from_secs(3600))).unwrap();
    let original = session.create_browser(&queue).unwrap().next().unwrap().unwrap();
    // A new timestamp would differ after this delay.
    std::thread::sleep(Duration::from_millis(30));

    let _forwarder = Forwarder::builder(&local, &queue, &remote, &queue).start().unwrap();

    let consumer = remote.create_session(AckMode::Auto).unwrap().create_consumer(&queue).unwrap();
    let forwarded = consumer.receive_timeout(TEST_TIMEOUT).unwrap().unwrap();
    assert_eq!(forwarded.timestamp(), original.timestamp());
    assert_eq!(forwarded.expiration(), original.expiration());
}

/// `from_url` only parses the URL; it opens no connection.
#[test]
fn cleartext_password_needs_loopback_or_url_option() {
    for url in [
        "amqp://me:secret@broker.invalid",
        "amqp://me:secret@127.0.0.1?failover=broker.invalid",
        "amqp://me:secret@localhost.invalid",
    ] {
        let error = ConnectionFactory::from_url(url).unwrap_err().to_string();
        assert!(error.contains("allow_cleartext_password") && !error.contains("secret"), "{error}");
    }
    for url in [
        "amqp://me:secret@broker.invalid?allow_cleartext_password=true",
        "amqps://me:secret@broker.invalid",
        "amqp://me:secret@LocalHost?failover=127.0.0.2,[::1]",
        "amqp://broker.invalid",
    ] {
        ConnectionFactory::from_url(url).unwrap();
    }
}

#[test]
fn url_durations_and_sizes_use_settings_file_syntax() {
    let parse_options =
        |options| ConnectionFactory::from_url(format!("amqp://localhost?{options}"));
    for options in ["request_timeout=5M", "reconnect_timeout=1M", "max_message_size=99999999999EiB"]
    {
        assert!(matches!(parse_options(options), Err(Error::InvalidUrl(_))), "{options}");
    }
    for options in ["request_timeout=5MIN", "max_message_size=2MiB", "max_message_size=4096"] {
        parse_options(options).unwrap();
    }
}

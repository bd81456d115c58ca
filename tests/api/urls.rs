//! `ConnectionFactory::from_url`.

use nookmq::{AckMode, ConnectionFactory, Error, Queue};

use crate::common::*;

fn send_text(factory: &ConnectionFactory, text: &str) -> TestResult {
    factory.create_session(AckMode::Auto)?.send(Queue::new("work")?, text)?;
    Ok(())
}

fn receive_queue_texts(factory: &ConnectionFactory) -> TestResult<Vec<String>> {
    Ok(receive_all_texts(
        &factory.create_session(AckMode::Auto)?.create_consumer(Queue::new("work")?)?,
    ))
}

#[test]
fn mem_url_creates_new_broker_shared_by_factory_clones() -> TestResult {
    let factory = ConnectionFactory::from_url("mem://")?;
    send_text(&factory, "m1")?;
    assert!(receive_queue_texts(&ConnectionFactory::from_url(" MEM://\r\n")?)?.is_empty());
    assert_eq!(receive_queue_texts(&factory.clone())?, ["m1"]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn file_url_opens_store_and_unlocks_on_last_drop() -> TestResult {
    let directory = tempfile::tempdir()?;
    let path = directory.path().display();
    send_text(&ConnectionFactory::from_url(format!("file://{path}/my data"))?, "m1")?;
    send_text(&ConnectionFactory::from_url(format!("FILE://localhost{path}/my%20data/"))?, "m2")?;
    let broker = nookmq::Broker::open(directory.path().join("my data"))?;
    assert_eq!(receive_queue_texts(&ConnectionFactory::new(&broker))?, ["m1", "m2"]);
    Ok(())
}

#[test]
fn invalid_url_error_names_cause_and_omits_password() {
    for (url, expected_text) in [
        ("", "no scheme"),
        ("data", "no scheme"),
        ("ann:secret@localhost", "no scheme"),
        ("mem://name", "no name"),
        ("http://ann:secret@localhost", "unknown"),
        ("tcp://ann:secret@localhost:61616", "amqp://"),
        ("file://", "needs a directory"),
        ("file:///data?password=secret", "no options"),
    ] {
        let error = ConnectionFactory::from_url(url).unwrap_err();
        assert!(matches!(error, Error::InvalidUrl(_)), "{url}: {error}");
        assert!(error.to_string().contains(expected_text), "{url}: {error}");
        assert!(!format!("{error} {error:?}").contains("secret"), "{error}");
    }
}

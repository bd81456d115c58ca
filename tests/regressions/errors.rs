//! JSON bodies and the source chains of errors.

use std::error::Error as StdError;
use std::io;
use std::sync::Arc;

use nookmq::{AckMode, Broker, CommitError, ConnectionFactory, Error, Message, Queue, StoreError};

fn find_source<T: StdError + 'static>(error: &dyn StdError) -> Option<&T> {
    std::iter::successors(error.source(), |&error| error.source())
        .find_map(|error| error.downcast_ref())
}

fn create_store_error() -> Error {
    let cause = Arc::new(io::ErrorKind::PermissionDenied.into());
    StoreError::Io { action: "write", file: "segment".into(), offset: None, cause }.into()
}

#[test]
fn source_chain_ends_in_io_error() {
    let errors: [Box<dyn StdError>; _] = [
        Box::new(create_store_error()),
        Box::new(Error::Thread(Arc::new(io::ErrorKind::PermissionDenied.into()))),
        Box::new(Error::OutcomeUnknown(Box::new(create_store_error()))),
        Box::new(CommitError::RolledBack(create_store_error())),
        Box::new(CommitError::OutcomeUnknown(create_store_error())),
    ];
    for error in errors {
        let kind = find_source::<io::Error>(&*error).map(io::Error::kind);
        assert_eq!(kind, Some(io::ErrorKind::PermissionDenied), "{error}");
    }
}

#[test]
fn source_of_send_error_is_its_cause() -> nookmq::Result<()> {
    let session = ConnectionFactory::new(&Broker::in_memory()).create_session(AckMode::Auto)?;
    let error = session.send(Queue::new("work")?, Message::empty().with_priority(10)).unwrap_err();
    assert!(matches!(find_source(&error), Some(Error::InvalidPriority(10))));
    Ok(())
}

#[cfg(feature = "amqp")]
#[test]
fn source_of_remote_error_is_its_cause() -> nookmq::Result<()> {
    let cause = Box::new(Error::NoReplyTo);
    let error = nookmq::RemoteError::Unreadable { from: Queue::new("work")?.into(), cause };
    assert!(matches!(find_source(&Error::from(error)), Some(Error::NoReplyTo)));
    Ok(())
}

#[cfg(feature = "serde")]
mod json {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn source_chain_of_import_error_ends_in_io_error() {
        struct FailingReader;

        impl io::Read for FailingReader {
            fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
                Err(io::ErrorKind::ConnectionReset.into())
            }
        }

        let error = Broker::in_memory().import(io::BufReader::new(FailingReader)).unwrap_err();
        let kind = find_source::<io::Error>(&error).map(io::Error::kind);
        assert_eq!(kind, Some(io::ErrorKind::ConnectionReset));
    }

    #[test]
    fn decode_error_has_only_category_and_position() {
        for (body, expected) in [
            (r#"["4111111111111111"]"#, "the JSON does not match the type at line 1 column 19"),
            ("[4111111111111111]", "the JSON does not match the type at line 1 column 17"),
            ("[1,\nsecret]", "the JSON has a syntax error at line 2 column 1"),
            ("[1", "the JSON is truncated at line 1 column 2"),
        ] {
            let error = Message::text(body).decode_json::<Vec<u8>>().unwrap_err();
            assert_eq!(error.to_string(), format!("cannot decode the body: {expected}"));
        }
    }

    #[derive(serde::Serialize)]
    enum Reading {
        Newtype(f32),
        Tuple(u8, f64),
        Struct { samples: Vec<Option<f64>> },
    }

    fn encode_at_each_depth(number: f64) -> [nookmq::Result<Message>; 6] {
        [
            Message::json(&number),
            Message::json(&(1, [number])),
            Message::json(&BTreeMap::from([("key", number)])),
            Message::json(&Reading::Newtype(number as f32)),
            Message::json(&Reading::Tuple(1, number)),
            Message::json(&Reading::Struct { samples: vec![None, Some(number)] }),
        ]
    }

    #[test]
    fn non_finite_number_is_rejected_at_any_depth() {
        for number in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            for result in encode_at_each_depth(number) {
                assert!(matches!(result, Err(Error::Encode(_))), "{number}: {result:?}");
            }
        }
        let [.., nested] = encode_at_each_depth(1.5).map(Result::unwrap);
        assert_eq!(nested.as_text(), Some(r#"{"Struct":{"samples":[null,1.5]}}"#));
    }
}

//! Validation of settings.

use std::time::Duration;

use nookmq::{Backoff, Broker, Policy};

#[test]
fn builder_with_invalid_value_fails_with_key_name() {
    let inverted_backoff = Backoff::doubling(Duration::from_secs(2), Duration::from_secs(1));
    for (settings, key) in [
        (Broker::builder().disk_limit(0), "disk_limit"),
        (Broker::builder().segment_size(0), "segment_size"),
        (Broker::builder().policy("q", Policy::new().backoff(inverted_backoff)), "backoff"),
    ] {
        let parent_directory = tempfile::tempdir().unwrap();
        let store_directory = parent_directory.path().join("store");
        for result in [settings.clone().in_memory(), settings.open(&store_directory)] {
            let error = result.expect_err(key);
            assert!(error.to_string().contains(key), "{error}");
        }
        assert!(!store_directory.exists(), "an invalid {key} created a store");
    }
}

#[cfg(feature = "serde")]
#[test]
fn size_that_overflows_u64_is_rejected() {
    let toml = "url = 'mem://'\nbroker.memory_limit = '99999999999EiB'";
    let message = nookmq::Settings::from_toml(toml).unwrap_err().to_string();
    assert!(message.contains("line 2: broker.memory_limit"), "{message}");
}

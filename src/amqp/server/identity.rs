//! An authenticated client and its permissions.

use crate::error::{Error, RemoteError, Result};
use crate::names::Destination;
use crate::names::pattern::{MULTI_SEGMENT_WILDCARD, SINGLE_SEGMENT_WILDCARD};
use crate::settings::Permissions;

#[derive(Clone, Copy)]
pub(super) enum Action {
    Send,
    Consume,
    Administer,
}

pub(super) struct Identity {
    /// `None` for an anonymous client.
    pub user: Option<String>,
    pub permissions: Permissions,
}

impl Identity {
    /// A temporary destination needs no permission: only its connection can consume from it, and
    /// its name cannot be guessed.
    pub(super) fn check_permission(&self, action: Action, destination: &Destination) -> Result<()> {
        let (permission, patterns) = match action {
            Action::Send => ("send", &self.permissions.send),
            Action::Consume => ("consume", &self.permissions.consume),
            Action::Administer => ("administer", &self.permissions.administer),
        };
        let name = destination.name();
        if destination.is_temporary()
            || patterns.iter().any(|pattern| includes_pattern(pattern, name))
        {
            return Ok(());
        }
        let client = match &self.user {
            Some(user) => format!("user {user:?}"),
            None => "an anonymous client".to_owned(),
        };
        let reason = format!("{client} has no {permission} permission for {destination}");
        Err(Error::Remote(RemoteError::Unauthorized(reason)))
    }
}

/// Whether `granted` matches every name that `requested` matches.
fn includes_pattern(granted: &str, requested: &str) -> bool {
    let mut requested_segments = requested.split('.');
    for granted_segment in granted.split('.') {
        match (granted_segment, requested_segments.next()) {
            (MULTI_SEGMENT_WILDCARD, Some(_)) => return true,
            (_, None | Some(MULTI_SEGMENT_WILDCARD)) => return false,
            (SINGLE_SEGMENT_WILDCARD, _) => {}
            (expected, Some(segment)) if expected == segment => {}
            _ => return false,
        }
    }
    requested_segments.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::includes_pattern;

    #[test]
    fn wildcard_request_needs_grant_for_every_match() {
        for (granted, requested, expected) in [
            ("a.*", "a.b", true),
            ("a.*", "a.*", true),
            ("a.*", "a.>", false),
            ("a.b", "a.*", false),
            ("a.>", "a.*.>", true),
            ("a.>", ">", false),
            ("*.>", ">", false),
            ("a.*.>", "a.>", false),
            (">", ">", true),
        ] {
            assert_eq!(includes_pattern(granted, requested), expected, "{granted} for {requested}");
        }
    }
}

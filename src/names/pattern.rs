//! Dot-separated names with the wildcards `*` (one segment) and `>` (all remaining segments).

pub(crate) const SINGLE_SEGMENT_WILDCARD: &str = "*";
pub(crate) const MULTI_SEGMENT_WILDCARD: &str = ">";

/// An invalid name or pattern. It converts to `Error::InvalidName`.
pub(crate) struct NameError<'a> {
    pub name: &'a str,
    pub reason: &'static str,
}

/// Fails if `pattern` is valid neither as a name nor as a pattern.
pub(crate) fn validate_pattern(pattern: &str) -> Result<(), NameError<'_>> {
    let reason = if pattern.trim().is_empty() {
        "the name is empty or contains only whitespace"
    } else if pattern.rsplit('.').skip(1).any(|segment| segment == MULTI_SEGMENT_WILDCARD) {
        "the wildcard `>` must be the last segment"
    } else {
        return Ok(());
    };
    Err(NameError { name: pattern, reason })
}

pub(crate) fn is_wildcard(segment: &str) -> bool {
    segment == SINGLE_SEGMENT_WILDCARD || segment == MULTI_SEGMENT_WILDCARD
}

pub(crate) fn has_wildcards(pattern: &str) -> bool {
    pattern.split('.').any(is_wildcard)
}

/// Matches one pattern. Routing uses the pattern indexes, which are tested against this function.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let mut segments = name.split('.');
    for expected in pattern.split('.') {
        match segments.next() {
            Some(_) if expected == MULTI_SEGMENT_WILDCARD => return true,
            Some(segment) if expected == SINGLE_SEGMENT_WILDCARD || expected == segment => {}
            _ => return false,
        }
    }
    segments.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcard_matches_complete_segments_only() {
        for (pattern, name, expected) in [
            ("a.*", "a.b", true),
            ("a.*", "a", false),
            ("a.*", "a.b.c", false),
            ("a.>", "a.b.c", true),
            ("a.>", "a", false),
            ("a.>", "ab.c", false),
            ("a*", "ab", false),
            (">", "a", true),
            ("*.b", "a.b", true),
        ] {
            assert_eq!(matches(pattern, name), expected, "{pattern} on {name}");
        }
    }
}

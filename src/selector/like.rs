//! `LIKE` patterns. Each segment between `%` wildcards is matched once, at its leftmost occurrence,
//! so there is no backtracking.

use std::collections::BTreeMap;

pub(super) struct LikePattern {
    /// The segment before the first `%`.
    prefix: PatternSegment,
    middle: Vec<SegmentSearcher>,
    /// The segment after the last `%`, or `None` if the pattern has no `%`.
    suffix: Option<PatternSegment>,
}

/// A part of a pattern that contains no `%` wildcard.
enum PatternSegment {
    /// Not a `Literal`: `memcmp` on an empty `String`'s dangling pointer is slow on some CPUs.
    Empty,
    Literal(String),
    /// `None` represents the `_` wildcard.
    Wildcard(Vec<Option<char>>),
}

/// Finds a segment at any offset in the text.
enum SegmentSearcher {
    Literal(String),
    /// The shift-and algorithm finds the segment's first 128 characters in one pass. Bit `n` of a
    /// character's mask is set if the character matches at index `n`.
    Wildcard {
        masks: Vec<(char, u128)>,
        wildcard_mask: u128,
        final_bit: u128,
        remainder: PatternSegment,
    },
}

impl LikePattern {
    /// Returns `None` if `escape` precedes anything but `%`, `_` or itself, which SQL-92 forbids.
    pub(super) fn new(pattern: &str, escape: Option<char>) -> Option<Self> {
        let mut segments = Vec::new();
        let mut current_segment = Vec::new();
        let mut characters = pattern.chars();
        while let Some(character) = characters.next() {
            match character {
                _ if Some(character) == escape => {
                    let escaped =
                        characters.next().filter(|c| ['%', '_', character].contains(c))?;
                    current_segment.push(Some(escaped));
                }
                '%' => segments.push(std::mem::take(&mut current_segment)),
                '_' => current_segment.push(None),
                _ => current_segment.push(Some(character)),
            }
        }
        let Some((first, middle)) = segments.split_first() else {
            let prefix = PatternSegment::new(&current_segment);
            return Some(Self { prefix, middle: Vec::new(), suffix: None });
        };
        let middle = middle.iter().filter(|segment| !segment.is_empty());
        Some(Self {
            prefix: PatternSegment::new(first),
            middle: middle.map(|segment| SegmentSearcher::new(segment)).collect(),
            suffix: Some(PatternSegment::new(&current_segment)),
        })
    }

    pub(super) fn matches(&self, text: &str) -> bool {
        let Some(text) = self.prefix.strip_prefix(text) else {
            return false;
        };
        let Some(suffix) = &self.suffix else {
            return text.is_empty();
        };
        suffix.strip_suffix(text).is_some_and(|text| {
            self.middle.iter().try_fold(text, |text, part| part.strip_through_match(text)).is_some()
        })
    }
}

impl PatternSegment {
    fn new(elements: &[Option<char>]) -> Self {
        match elements.iter().copied().collect() {
            Some(_) if elements.is_empty() => Self::Empty,
            Some(literal) => Self::Literal(literal),
            None => Self::Wildcard(elements.to_vec()),
        }
    }

    fn strip_prefix<'a>(&self, text: &'a str) -> Option<&'a str> {
        let mut characters = text.chars();
        match self {
            Self::Empty => Some(text),
            Self::Literal(literal) => text.strip_prefix(literal),
            Self::Wildcard(elements) => {
                matches_elements(elements.iter(), &mut characters).then_some(characters.as_str())
            }
        }
    }

    fn strip_suffix<'a>(&self, text: &'a str) -> Option<&'a str> {
        let mut characters = text.chars();
        match self {
            Self::Empty => Some(text),
            Self::Literal(literal) => text.strip_suffix(literal),
            Self::Wildcard(elements) => {
                matches_elements(elements.iter().rev(), characters.by_ref().rev())
                    .then_some(characters.as_str())
            }
        }
    }
}

fn matches_elements<'a>(
    mut elements: impl Iterator<Item = &'a Option<char>>,
    mut characters: impl Iterator<Item = char>,
) -> bool {
    elements.all(|element| {
        characters.next().is_some_and(|actual| element.is_none_or(|expected| expected == actual))
    })
}

impl SegmentSearcher {
    fn new(elements: &[Option<char>]) -> Self {
        if let PatternSegment::Literal(literal) = PatternSegment::new(elements) {
            return Self::Literal(literal);
        }
        let (head, remainder) = elements.split_at(elements.len().min(u128::BITS as usize));
        let mut masks = BTreeMap::new();
        let mut wildcard_mask = 0;
        for (index, expected) in head.iter().enumerate() {
            match expected {
                Some(character) => *masks.entry(*character).or_default() |= 1 << index,
                None => wildcard_mask |= 1 << index,
            }
        }
        Self::Wildcard {
            masks: masks.into_iter().collect(),
            wildcard_mask,
            final_bit: 1 << (head.len() - 1),
            remainder: PatternSegment::new(remainder),
        }
    }

    /// Returns the text after the leftmost match.
    fn strip_through_match<'a>(&self, text: &'a str) -> Option<&'a str> {
        match self {
            Self::Literal(literal) => text.split_once(literal).map(|(_, after)| after),
            Self::Wildcard { masks, wildcard_mask, final_bit, remainder } => {
                let mut match_bits = 0_u128;
                let mut characters = text.chars();
                loop {
                    let character = characters.next()?;
                    let mask_index = masks
                        .binary_search_by_key(&character, |&(mask_character, _)| mask_character);
                    match_bits = (match_bits << 1 | 1)
                        & (wildcard_mask | mask_index.map_or(0, |index| masks[index].1));
                    if match_bits & final_bit != 0
                        && let Some(after) = remainder.strip_prefix(characters.as_str())
                    {
                        return Some(after);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches_pattern(text: &str, pattern: &str) -> bool {
        LikePattern::new(pattern, None).unwrap().matches(text)
    }

    fn matches_recursively(text: &[char], pattern: &[char]) -> bool {
        match pattern {
            [] => text.is_empty(),
            ['%', remainder @ ..] => {
                (0..=text.len()).any(|skip| matches_recursively(&text[skip..], remainder))
            }
            [expected, remainder @ ..] => {
                text.first().is_some_and(|actual| ['_', *actual].contains(expected))
                    && matches_recursively(&text[1..], remainder)
            }
        }
    }

    #[test]
    fn random_patterns_match_reference_implementation() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut generate_text = |alphabet: &[char]| -> Vec<char> {
            (0..rng.usize(..9)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect()
        };
        for _ in 0..30_000 {
            let (text, pattern) =
                (generate_text(&['a', '😀']), generate_text(&['a', '😀', '_', '%']));
            let expected = matches_recursively(&text, &pattern);
            let (text, pattern) = (String::from_iter(text), String::from_iter(pattern));
            assert_eq!(matches_pattern(&text, &pattern), expected, "{text} LIKE {pattern}");
        }
    }

    #[test]
    fn wildcard_segment_longer_than_mask_matches() {
        for pair_count in [63, 64, 65, 200] {
            let pattern = format!("%{}b%", "a_".repeat(pair_count));
            assert!(matches_pattern(&format!("{}b!", "ax".repeat(pair_count + 3)), &pattern));
            assert!(!matches_pattern(&format!("{}b!", "ax".repeat(pair_count - 1)), &pattern));
            assert!(!matches_pattern(&"ax".repeat(pair_count + 3), &pattern));
        }
    }

    #[test]
    fn pathological_patterns_terminate_without_backtracking() {
        let text = "a".repeat(200_000);
        assert!(!matches_pattern(&text, &format!("{}b%", "%a".repeat(10_000))));
        assert!(!matches_pattern(&text, &format!("%{}b%", "a".repeat(50_000))));
        assert!(!matches_pattern(&text, &format!("%{}b%", "a_".repeat(60))));
    }

    #[test]
    fn wildcard_as_escape_character_matches_literally() {
        let pattern = LikePattern::new("a%%_", Some('%')).unwrap();
        assert!(pattern.matches("a%x"));
        assert!(!pattern.matches("abx"));
    }
}

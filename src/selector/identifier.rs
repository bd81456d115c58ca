//! The characters of a Java identifier, as `java.lang.Character` defines them.

use unicode_properties::{GeneralCategory as Category, UnicodeGeneralCategory};

/// `Character.isJavaIdentifierStart`.
pub(super) fn is_identifier_start(character: char) -> bool {
    if character.is_ascii() {
        return character.is_ascii_alphabetic() || matches!(character, '$' | '_');
    }
    matches!(
        character.general_category(),
        Category::UppercaseLetter
            | Category::LowercaseLetter
            | Category::TitlecaseLetter
            | Category::ModifierLetter
            | Category::OtherLetter
            | Category::LetterNumber
            | Category::CurrencySymbol
            | Category::ConnectorPunctuation
    )
}

/// `Character.isJavaIdentifierPart`, which includes "ignorable" control and format characters.
pub(super) fn is_identifier_part(character: char) -> bool {
    is_identifier_start(character)
        || matches!(character, '0'..='9' | '\0'..='\x08' | '\x0e'..='\x1b' | '\x7f'..='\u{9f}')
        || !character.is_ascii()
            && matches!(
                character.general_category(),
                Category::DecimalNumber
                    | Category::SpacingMark
                    | Category::NonspacingMark
                    | Category::Format
            )
}

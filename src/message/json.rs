//! JSON bodies, which replace JMS's `ObjectMessage`.

use serde::{Deserialize, Serialize};
use serde_json::error::Category;

use super::finite_floats::FiniteFloats;
use super::{Body, Message};
use crate::error::{Error, Result};

impl Message {
    /// Creates a text message that contains `value` as JSON, with the content type
    /// `application/json`.
    ///
    /// ```
    /// use nookmq::Message;
    ///
    /// let message = Message::json(&("tea", 2))?;
    /// assert_eq!(message.as_text(), Some(r#"["tea",2]"#));
    /// assert_eq!(message.decode_json::<(&str, u32)>()?, ("tea", 2));
    /// # Ok::<(), nookmq::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Error::Encode`] if JSON cannot represent `value`, such as NaN, an infinity or
    /// a map with tuple keys.
    pub fn json<T: Serialize + ?Sized>(value: &T) -> Result<Self> {
        let text = serde_json::to_string(&FiniteFloats(value))
            .map_err(|error| Error::Encode(error.to_string()))?;
        Ok(Self::text(text).with_content_type("application/json"))
    }

    /// Deserializes a text or bytes body as JSON, regardless of the content type.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Decode`] with the category of the error and its position. The error is
    /// safe to log, because it contains no part of the body.
    pub fn decode_json<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        let decoded = match self.body() {
            Body::Text(text) => serde_json::from_str(text),
            Body::Bytes(bytes) => serde_json::from_slice(bytes),
            body => {
                return Err(Error::Decode(format!(
                    "the body is neither text nor bytes, got {body:?}"
                )));
            }
        };
        decoded.map_err(|error| {
            // The description that `serde_json` provides quotes values from the body.
            let category = match error.classify() {
                Category::Data => "does not match the type",
                Category::Eof => "is truncated",
                Category::Syntax | Category::Io => "has a syntax error",
            };
            let (line, column) = (error.line(), error.column());
            Error::Decode(format!("the JSON {category} at line {line} column {column}"))
        })
    }
}

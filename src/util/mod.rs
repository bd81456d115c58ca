//! General-purpose code that does not depend on any messaging type.

pub(crate) mod collections;
pub(crate) mod escape;
pub(crate) mod sync;
pub(crate) mod varint;

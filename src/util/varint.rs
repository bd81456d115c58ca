//! Unsigned LEB128 integers (varints) and length-prefixed byte strings.

/// An append-only byte buffer.
pub(crate) trait ByteWriter {
    fn write_bytes(&mut self, bytes: &[u8]);
    fn write_byte(&mut self, byte: u8);

    #[inline(always)]
    fn write_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.write_byte(value as u8 | 0x80);
            value >>= 7;
        }
        self.write_byte(value as u8);
    }

    /// Writes the length of `bytes` as a varint, then `bytes`.
    #[inline(always)]
    fn write_length_prefixed(&mut self, bytes: &[u8]) {
        self.write_varint(bytes.len() as u64);
        self.write_bytes(bytes);
    }
}

impl<const N: usize> ByteWriter for smallvec::SmallVec<u8, N> {
    #[inline]
    fn write_bytes(&mut self, bytes: &[u8]) {
        self.extend(bytes);
    }

    #[inline]
    fn write_byte(&mut self, byte: u8) {
        self.push(byte);
    }
}

impl ByteWriter for Vec<u8> {
    #[inline]
    fn write_bytes(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    #[inline]
    fn write_byte(&mut self, byte: u8) {
        self.push(byte);
    }
}

/// Decodes the output of a [`ByteWriter`]. The field is the unread input. Every method returns
/// `None` if the input is truncated or malformed.
#[derive(Clone, Copy)]
pub(crate) struct ByteReader<'a>(pub &'a [u8]);

impl<'a> ByteReader<'a> {
    #[inline]
    pub(crate) fn read_byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline]
    pub(crate) fn read_bytes(&mut self, len: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(len).ok()?)
    }

    #[inline(always)]
    pub(crate) fn read_varint(&mut self) -> Option<u64> {
        let mut value = 0;
        let mut shift = 0;
        loop {
            let byte = self.read_byte()?;
            value |= u64::from(byte & 0x7f).checked_shl(shift)?;
            if byte < 0x80 {
                return Some(value);
            }
            shift += 7;
        }
    }

    #[inline]
    pub(crate) fn read_length_prefixed(&mut self) -> Option<&'a [u8]> {
        let len = self.read_varint()?;
        self.read_bytes(len)
    }

    /// Reads a length-prefixed UTF-8 string.
    #[inline]
    pub(crate) fn read_str(&mut self) -> Option<&'a str> {
        std::str::from_utf8(self.read_length_prefixed()?).ok()
    }
}

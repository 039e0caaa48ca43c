//! The part of protobuf's encoding that the hand-written codec needs.

use crate::error::{Error, ErrorKind};

/// Bytes that are not the protobuf message that they should be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Malformed;

impl From<Malformed> for Error {
    #[cold]
    fn from(_: Malformed) -> Self {
        Self::new(ErrorKind::Internal, "the service's reply is damaged")
    }
}

// The wire types, which are the low three bits of a field's tag.
pub(super) const VARINT: u32 = 0;
pub(super) const FIXED64: u32 = 1;
pub(super) const LENGTH_DELIMITED: u32 = 2;
const FIXED32: u32 = 5;

/// The tag of a field whose number is under 16, which takes one byte.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) const fn short_tag(number: u32, wire_type: u32) -> u8 {
    (number << 3 | wire_type) as u8
}

/// A field's payload, by wire type.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Payload<'a> {
    Varint(u64),
    Fixed64(u64),
    Bytes(&'a [u8]),
    Fixed32,
}

/// The numbered fields of one message. It ends after the first malformed one.
#[derive(Debug, Clone)]
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// The payloads of a repeated message field.
    #[inline]
    pub fn repeated(self, number: u32) -> Repeated<'a> {
        Repeated { fields: self, number }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn varint(&mut self) -> Result<u64, Malformed> {
        match self.0 {
            [byte @ ..0x80, rest @ ..] => {
                self.0 = rest;
                Ok(u64::from(*byte))
            }
            [low, high @ ..0x80, rest @ ..] => {
                self.0 = rest;
                Ok(u64::from(low & 0x7f) | u64::from(*high) << 7)
            }
            bytes => {
                let (value, rest) = long_varint(bytes)?;
                self.0 = rest;
                Ok(value)
            }
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take(&mut self, len: u64) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..usize::try_from(len).map_err(|_| Malformed)?).ok_or(Malformed)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn field(&mut self) -> Result<(u32, Payload<'a>), Malformed> {
        let tag = u32::try_from(self.varint()?).map_err(|_| Malformed)?;
        let payload = match tag & 7 {
            LENGTH_DELIMITED => {
                let len = self.varint()?;
                Payload::Bytes(self.take(len)?)
            }
            VARINT => Payload::Varint(self.varint()?),
            FIXED64 => {
                Payload::Fixed64(u64::from_le_bytes(*self.take(8)?.first_chunk().ok_or(Malformed)?))
            }
            FIXED32 => self.take(4).map(|_| Payload::Fixed32)?,
            _ => return Err(Malformed),
        };
        Ok((tag >> 3, payload))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<(u32, Payload<'a>), Malformed>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        Some(self.field().inspect_err(|_| self.0 = &[]))
    }
}

/// See [`Fields::repeated`]. It is no `filter_map`, as that would not be inlined.
#[derive(Debug, Clone)]
pub(crate) struct Repeated<'a> {
    fields: Fields<'a>,
    number: u32,
}

impl<'a> Repeated<'a> {
    /// The rest of the message.
    #[inline]
    pub fn unread(&self) -> &'a [u8] {
        self.fields.0
    }
}

impl<'a> Iterator for Repeated<'a> {
    type Item = Result<&'a [u8], Malformed>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn next(&mut self) -> Option<Self::Item> {
        if let Some((payload, rest)) = split_short(self.number, self.fields.0) {
            self.fields.0 = rest;
            return Some(Ok(payload));
        }
        loop {
            match self.fields.next()? {
                Ok((found, Payload::Bytes(bytes))) if found == self.number => {
                    return Some(Ok(bytes));
                }
                Ok((found, _)) if found != self.number => {}
                _ => return Some(Err(Malformed)),
            }
        }
    }
}

/// The payload and what follows, if `bytes` start with field `number`, whose tag takes a byte, and
/// the payload is under 16 KiB. Most are.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn split_short(number: u32, bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    match bytes {
        [tag, rest @ ..] if number < 16 && *tag == short_tag(number, LENGTH_DELIMITED) => {
            split_payload(rest)
        }
        _ => None,
    }
}

/// The same, from after the tag.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn split_payload(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    match bytes {
        [len @ ..0x80, rest @ ..] => rest.split_at_checked(usize::from(*len)),
        [low, high @ ..0x80, rest @ ..] => {
            rest.split_at_checked(usize::from(low & 0x7f) | usize::from(*high) << 7)
        }
        _ => None,
    }
}

/// The value and what follows, if `bytes` start with the varint field `number`, which is under 16.
/// Otherwise zero and all of them.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn split_number(number: u32, bytes: &[u8]) -> Result<(u64, &[u8]), Malformed> {
    match bytes {
        [tag, rest @ ..] if *tag == short_tag(number, VARINT) => split_varint(rest),
        _ => Ok((0, bytes)),
    }
}

/// The bit of each byte of a varint that says that another follows.
const MORE: u64 = 0x8080_8080_8080_8080;

/// [`split_varint`] out of line, for where most are short.
#[inline]
fn long_varint(bytes: &[u8]) -> Result<(u64, &[u8]), Malformed> {
    split_varint(bytes)
}

/// A varint and what follows it.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn split_varint(bytes: &[u8]) -> Result<(u64, &[u8]), Malformed> {
    // IDs, versions and times take at most eight bytes. Those are decoded as one word, with no
    // loop: cut off what follows the last byte, then close the gaps between the groups of seven
    // bits.
    if let Some(word) = first_word(bytes)
        && let ends @ 1.. = !word & MORE
    {
        let mut value = word & !MORE & (ends ^ (ends - 1));
        value = value & 0x007f_007f_007f_007f | (value & 0x7f00_7f00_7f00_7f00) >> 1;
        value = value & 0x0000_3fff_0000_3fff | (value & 0x3fff_0000_3fff_0000) >> 2;
        value = value & 0x0fff_ffff | (value & 0x0fff_ffff_0000_0000) >> 4;
        return Ok((value, &bytes[ends.trailing_zeros() as usize / 8 + 1..]));
    }
    let mut value = 0;
    for (at, &byte) in bytes.iter().enumerate().take(10) {
        value |= u64::from(byte & 0x7f) << (7 * at);
        if byte < 0x80 {
            return Ok((value, &bytes[at + 1..]));
        }
    }
    Err(Malformed)
}

/// The first eight bytes. Where there are only four to seven, the rest end no varint.
#[cfg_attr(not(debug_assertions), inline(always))]
fn first_word(bytes: &[u8]) -> Option<u64> {
    if let Some(word) = bytes.first_chunk() {
        return Some(u64::from_le_bytes(*word));
    }
    let low = u64::from(u32::from_le_bytes(*bytes.first_chunk()?));
    let high = u64::from(u32::from_le_bytes(*bytes.last_chunk()?));
    Some(low | high << (8 * (bytes.len() - 4)) | MORE << (8 * bytes.len()))
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) const fn varint_len(value: u64) -> usize {
    if value < 0x80 { 1 } else { (70 - value.leading_zeros() as usize) / 7 }
}

/// The size of a length-delimited field whose payload has `len` bytes.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) const fn bytes_len(number: u32, len: usize) -> usize {
    varint_len((number as u64) << 3) + varint_len(len as u64) + len
}

/// Appending fields to a message.
pub(crate) trait Put {
    fn put_number(&mut self, number: u32, value: u64);
    fn put_double(&mut self, number: u32, bits: u64);
    /// The tag and length of a field whose payload the caller appends.
    fn put_header(&mut self, number: u32, len: usize);
    fn put_bytes(&mut self, number: u32, bytes: &[u8]);
    /// Starts a field whose length is not yet known. Pass the result to [`close`](Self::close).
    fn open(&mut self, number: u32) -> Opened;
    fn close(&mut self, opened: Opened);
}

/// Where an open field's payload starts.
#[must_use]
pub(crate) struct Opened(usize);

/// A tag and a varint. The usual short ones take one check of the capacity and one store.
#[cfg_attr(not(debug_assertions), inline(always))]
fn put_tagged(out: &mut Vec<u8>, tag: u32, value: u64) {
    let low = |number: u64| number as u8 | 0x80;
    match (u64::from(tag), value) {
        (tag @ ..0x80, ..0x80) => out.extend_from_slice(&[tag as u8, value as u8]),
        (tag @ ..0x80, ..0x4000) => {
            out.extend_from_slice(&[tag as u8, low(value), (value >> 7) as u8])
        }
        (tag @ ..0x4000, ..0x80) => {
            out.extend_from_slice(&[low(tag), (tag >> 7) as u8, value as u8])
        }
        (tag @ 0x80..0x4000, ..0x4000) => {
            out.extend_from_slice(&[low(tag), (tag >> 7) as u8, low(value), (value >> 7) as u8])
        }
        (tag, _) => put_long(out, tag, value),
    }
}

#[inline(never)]
fn put_long(out: &mut Vec<u8>, tag: u64, value: u64) {
    let put = |out: &mut Vec<u8>, value| {
        let (bytes, len) = varint(value);
        // Appending a fixed length and cutting back is cheaper than a copy of a varying one.
        let end = out.len() + len;
        out.extend_from_slice(&bytes);
        out.truncate(end);
    };
    match tag {
        ..0x80 => out.push(tag as u8),
        0x80..0x4000 => out.extend_from_slice(&[tag as u8 | 0x80, (tag >> 7) as u8]),
        _ => put(out, tag),
    }
    put(out, value);
}

/// A varint's bytes, and how many of them it takes. They are built in registers, since the CPU
/// stalls on a wide load of bytes that were just stored one by one.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn varint(value: u64) -> ([u8; 16], usize) {
    let mut low = value & 0x0fff_ffff | (value & 0x00ff_ffff_f000_0000) << 4;
    low = low & 0x0000_3fff_0000_3fff | (low & 0x0fff_c000_0fff_c000) << 2;
    low = low & 0x007f_007f_007f_007f | (low & 0x3f80_3f80_3f80_3f80) << 1;
    let high = value >> 56 | (value >> 63) << 8;
    let len = varint_len(value);
    let more = MORE.checked_shr(8 * 9u32.saturating_sub(len as u32)).unwrap_or(0);
    ((u128::from(high) << 64 | u128::from(low | more)).to_le_bytes(), len)
}

impl Put for Vec<u8> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn put_number(&mut self, number: u32, value: u64) {
        put_tagged(self, number << 3 | VARINT, value);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn put_double(&mut self, number: u32, bits: u64) {
        // Every double of the service's has a field number under 16, and so a tag of one byte.
        self.push(short_tag(number, FIXED64));
        self.extend_from_slice(&bits.to_le_bytes());
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn put_header(&mut self, number: u32, len: usize) {
        put_tagged(self, number << 3 | LENGTH_DELIMITED, len as u64);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn put_bytes(&mut self, number: u32, bytes: &[u8]) {
        self.put_header(number, bytes.len());
        self.extend_from_slice(bytes);
    }

    #[inline]
    fn open(&mut self, number: u32) -> Opened {
        self.put_header(number, 0);
        Opened(self.len())
    }

    #[inline]
    fn close(&mut self, Opened(start): Opened) {
        let len = self.len() - start;
        if len < 0x80 {
            self[start - 1] = len as u8;
            return;
        }
        // One byte was reserved for the length; a longer one moves the payload up.
        let extra = varint_len(len as u64) - 1;
        self.resize(start + extra + len, 0);
        self.copy_within(start..start + len, start + extra);
        for at in 0..=extra {
            self[start - 1 + at] = (len >> (7 * at)) as u8 & 0x7f | u8::from(at < extra) << 7;
        }
    }
}

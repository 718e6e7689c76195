//! The encodings of Hadoop's `Writable` and of Java's `DataOutput`.

use std::io::{self, ErrorKind};

/// Hadoop's variable-length integer. A small one is its own byte; else a byte gives the count of those that follow.
pub fn put_vlong(out: &mut Vec<u8>, number: u64) {
    let skipped = number.leading_zeros() as usize / 8;
    match number {
        0..=127 => out.push(number as u8),
        _ => {
            out.push(0x88 + skipped as u8);
            out.extend(&number.to_be_bytes()[skipped..]);
        }
    }
}

/// Takes a vlong that is not negative.
fn take_vlong(input: &mut &[u8]) -> Option<u64> {
    match *input.split_off_first()? {
        small @ 0..=127 => Some(small.into()),
        first @ 0x88..=0x8f => {
            let bytes = input.split_off(..usize::from(0x90 - first))?;
            Some(bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
        }
        _ => None,
    }
}

pub fn put_text(out: &mut Vec<u8>, text: &[u8]) {
    put_vlong(out, text.len() as u64);
    out.extend(text);
}

fn take_text<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(take_vlong(input)?).ok()?;
    input.split_off(..length)
}

/// A token is an identifier, a password, a kind and a service.
pub fn token_password(mut token: &[u8]) -> Option<&[u8]> {
    let mut next = || take_text(&mut token);
    let [_, password, _, _] = [next()?, next()?, next()?, next()?];
    (!password.is_empty()).then_some(password)
}

/// Java's `writeUTF`: a two-byte length, then each UTF-16 unit in one to three bytes, none of them zero.
pub fn utf(text: &str) -> io::Result<Vec<u8>> {
    let mut out = vec![0; 2];
    for unit in text.encode_utf16() {
        let bits = |shift: u32| 0x80 | (unit >> shift & 0x3f) as u8;
        match unit {
            1..0x80 => out.push(unit as u8),
            0 | 0x80..0x800 => out.extend([0xc0 | (unit >> 6) as u8, bits(0)]),
            _ => out.extend([0xe0 | (unit >> 12) as u8, bits(6), bits(0)]),
        }
    }
    let length = u16::try_from(out.len() - 2).map_err(|error| io::Error::new(ErrorKind::InvalidInput, error))?;
    out[..2].copy_from_slice(&length.to_be_bytes());
    Ok(out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vlongs_have_hadoops_bytes_and_read_back() {
        let cases: [(u64, &[u8]); 4] =
            [(127, &[127]), (128, &[0x8f, 128]), (256, &[0x8e, 1, 0]), (1 << 32, &[0x8b, 1, 0, 0, 0, 0])];
        for (number, mut bytes) in cases {
            let mut out = Vec::new();
            put_vlong(&mut out, number);
            assert_eq!(out, bytes);
            assert_eq!(take_vlong(&mut bytes), Some(number));
        }
    }

    #[test]
    fn a_token_that_is_cut_short_or_damaged_gives_no_password_and_no_panic() {
        let mut token = Vec::new();
        [&[7; 200][..], b"secret", b"kind", b"service"].iter().for_each(|part| put_text(&mut token, part));
        assert_eq!(token_password(&token), Some(&b"secret"[..]));
        assert!((0..token.len()).all(|length| token_password(&token[..length]).is_none()));

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut damaged = token.clone();
            (0..3).for_each(|_| damaged[random.usize(..token.len())] = random.u8(..));
            assert!(token_password(&damaged).is_none_or(|password| password.len() < token.len()));
        }
    }

    #[test]
    fn java_strings_have_no_zero_byte_and_no_four_byte_form() {
        assert_eq!(utf("a\0é😀").unwrap(), b"\0\x0ba\xc0\x80\xc3\xa9\xed\xa0\xbd\xed\xb8\x80");
        assert!(utf(&"é".repeat(32_768)).is_err());
    }
}

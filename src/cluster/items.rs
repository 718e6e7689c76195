//! The items of `--each-line`, in a file of their own, so that a master's memory does not grow with them.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    path::Path,
};

use parking_lot::Mutex;

use crate::model::Text;

/// The offset of every so many items is kept.
const STRIDE: u64 = 64;

/// Each is ended by a NUL, which no item holds.
pub fn write(items: &[Text], to: &mut dyn Write) -> io::Result<()> {
    items.iter().try_for_each(|item| to.write_all(&item.0).and_then(|()| to.write_all(&[0])))
}

pub struct Items {
    file: Mutex<BufReader<File>>,
    offsets: Vec<u64>,
}

impl Items {
    pub fn open(path: &Path) -> io::Result<Self> {
        let (mut file, mut offsets, mut offset) = (BufReader::new(File::open(path)?), Vec::new(), 0);
        for number in 0.. {
            offsets.extend((number % STRIDE == 0).then_some(offset));
            match file.skip_until(0)? {
                0 => break,
                length => offset += length as u64,
            }
        }
        Ok(Self { file: file.into(), offsets })
    }

    pub fn get(&self, number: u64) -> io::Result<Text> {
        let mut file = self.file.lock();
        let offset = self.offsets.get((number / STRIDE) as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
        file.seek(SeekFrom::Start(*offset))?;
        nth(file.by_ref(), number % STRIDE)
    }
}

/// The item that follows `skipped` others.
pub fn nth(mut items: impl BufRead, skipped: u64) -> io::Result<Text> {
    (0..skipped).try_for_each(|_| items.skip_until(0).map(drop))?;
    items.split(0).next().unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into())).map(Text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_item_is_found_by_its_number() {
        let all: Vec<Text> = (0..200).map(|number| "x\n".repeat(number % 7 * 500).into()).collect();
        let mut file = tempfile::NamedTempFile::new().unwrap();
        write(&all, &mut file).unwrap();
        let items = Items::open(file.path()).unwrap();
        (0..200).rev().for_each(|number| assert_eq!(items.get(number).unwrap(), all[number as usize]));
        assert!(items.get(200).is_err());
    }
}

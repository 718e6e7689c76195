//! Writes Hadoop's TFile, uncompressed and unsorted.
//!
//! ```text
//! magic | a block per record | three index blocks | their directory | its offset | version | magic
//! ```

use std::io::{self, Write};

const MAGIC: [u8; 16] = 0xd111_d368_91b5_d7b6_39df_4140_92ba_e150_u128.to_be_bytes();
const VERSION: [u8; 4] = [0, 1, 0, 0];
const UNCOMPRESSED: &[u8] = b"none";
const MOST_CHUNK_BYTES: usize = 1 << 20;

pub struct TFile<W> {
    out: W,
    position: u64,
    records: Vec<(Vec<u8>, Region)>,
}

#[derive(Clone, Copy)]
struct Region {
    offset: u64,
    length: u64,
}

/// A value is a run of chunks. Each but the last has its length negated.
pub struct Value<'a, W>(&'a mut TFile<W>);

impl<W: Write> Write for Value<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(MOST_CHUNK_BYTES)];
        if !chunk.is_empty() {
            self.0.put(&Fields::default().number(-(chunk.len() as i64)).0)?;
            self.0.put(chunk)?;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.out.flush()
    }
}

impl<W: Write> TFile<W> {
    pub fn new(out: W) -> io::Result<Self> {
        let mut file = Self { out, position: 0, records: Vec::new() };
        file.put(&MAGIC)?;
        Ok(file)
    }

    pub fn append(&mut self, key: Vec<u8>, value: impl FnOnce(&mut Value<W>) -> io::Result<()>) -> io::Result<()> {
        let offset = self.put(&Fields::default().bytes(&key).0)?.offset;
        value(&mut Value(self))?;
        self.put(&[0])?;
        self.records.push((key, Region { offset, length: self.position - offset }));
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<W> {
        let count = self.records.len() as i64;
        let meta = Fields(VERSION.into()).number(count).bytes(b"");
        let first_key = self.records.first().map(|(key, _)| Fields::default().bytes(key)).unwrap_or_default();
        let mut keys = Fields::default().bytes(&first_key.0);
        let mut blocks = Fields::default().bytes(UNCOMPRESSED).number(count);
        for (key, region) in &self.records {
            keys = keys.bytes(&Fields::default().bytes(key).number(1).0);
            blocks = blocks.region(*region);
        }

        let mut directory = Fields::default().number(3);
        for (name, block) in [("data:TFile.meta", meta), ("data:TFile.index", keys), ("data:BCFile.index", blocks)] {
            directory = directory.bytes(name.as_bytes()).bytes(UNCOMPRESSED).region(self.put(&block.0)?);
        }
        let offset = self.put(&directory.0)?.offset;
        self.put(&[&offset.to_be_bytes()[..], &VERSION, &MAGIC].concat())?;
        Ok(self.out)
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<Region> {
        self.out.write_all(bytes)?;
        let region = Region { offset: self.position, length: bytes.len() as u64 };
        self.position += region.length;
        Ok(region)
    }
}

#[derive(Default)]
struct Fields(Vec<u8>);

impl Fields {
    /// TFile has its own variable-length integer. Readers take any form that fits, so two are enough.
    fn number(mut self, number: i64) -> Self {
        const EIGHT_BYTES_FOLLOW: u8 = 0x87;
        match number {
            -32..128 => self.0.push(number as u8),
            _ => self.0.extend([EIGHT_BYTES_FOLLOW].into_iter().chain(number.to_be_bytes())),
        }
        self
    }

    fn bytes(self, bytes: &[u8]) -> Self {
        let mut fields = self.number(bytes.len() as i64);
        fields.0.extend(bytes);
        fields
    }

    /// The length stands twice: as stored, and as it would be after decompression.
    fn region(self, Region { offset, length }: Region) -> Self {
        self.number(offset as i64).number(length as i64).number(length as i64)
    }
}

//! A run's standard streams: a client's own, pipes into its log, or a terminal.

use std::{
    fs::File,
    io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::fchown,
    },
};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::link::Link;
use crate::{
    keeper::{
        Launch,
        protocol::{Call, Fault},
    },
    logs::LogWriter,
    model::{Size, Stream, TerminalSize, User},
    platform::{clock, pty},
};

/// Bounds the last reads of a stream, in case a process outside the tree was handed its other end.
const LAST_READS: usize = 256;
/// Ends a line, or at the start of one the input, on a terminal.
const CONTROL_D: u8 = 4;

#[derive(Default)]
pub struct Streams {
    /// The program's ends. We keep those of the outputs, so that only its exit wakes us, not their closing too.
    theirs: [Option<OwnedFd>; 3],
    terminal: bool,
    outputs: [Option<File>; 2],
    log: Option<Box<LogWriter>>,
    input: Option<Input>,
}

struct Input {
    /// None once it is closed.
    file: Option<File>,
    offset: u64,
    offered: Option<Offer>,
}

struct Offer {
    call: Call,
    /// What is left, from `Input::offset` on.
    bytes: Vec<u8>,
    end: bool,
}

/// `/dev/stdout` and its kin open a pipe anew, which only its owner may do.
fn give(end: impl AsFd, owner: Option<&User>) -> io::Result<()> {
    owner.map_or(Ok(()), |user| fchown(end, Some(user.uid), None))
}

fn unblock(end: impl AsFd) -> io::Result<()> {
    Ok(fcntl(end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop)?)
}

/// A pipe that a program writes and we read.
pub fn pipe_from(owner: Option<&User>) -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    unblock(&reader).and_then(|()| give(&writer, owner)).map(|()| (reader, writer))
}

impl Streams {
    pub fn handed(streams: [OwnedFd; 3], terminal: bool) -> Self {
        Self { theirs: streams.map(Some), terminal, ..Self::default() }
    }

    pub fn captured(launch: &Launch, log_size: Size, owner: Option<&User>) -> io::Result<Self> {
        let log = Some(Box::new(LogWriter::new(launch.logs.clone(), log_size, launch.attempt)));
        let input = |file| Some(Input { file: Some(file), offset: 0, offered: None });
        let mut streams = Self { log, terminal: launch.terminal.is_some(), ..Self::default() };
        if let Some(size) = launch.terminal {
            let (ours, theirs) = pty::open(size)?;
            give(&theirs, owner)?;
            streams.theirs = [theirs.try_clone()?, theirs.try_clone()?, theirs].map(|end| Some(end.into()));
            streams.input = input(ours.try_clone()?).filter(|_| launch.stdin);
            streams.outputs[0] = Some(ours);
            return Ok(streams);
        }
        for (ours, theirs) in streams.outputs.iter_mut().zip(&mut streams.theirs[1..]) {
            let (reader, writer) = pipe_from(owner)?;
            (*ours, *theirs) = (Some(OwnedFd::from(reader).into()), Some(writer.into()));
        }
        if launch.stdin {
            let (reader, writer) = io::pipe()?;
            unblock(&writer).and_then(|()| give(&reader, owner))?;
            (streams.theirs[0], streams.input) = (Some(reader.into()), input(OwnedFd::from(writer).into()));
        }
        Ok(streams)
    }

    /// The program's three streams, and whether the first is to be its controlling terminal.
    pub fn theirs<'a>(&'a self, null: &'a File) -> ([BorrowedFd<'a>; 3], bool) {
        (self.theirs.each_ref().map(|end| end.as_ref().map_or(null.as_fd(), AsFd::as_fd)), self.terminal)
    }

    /// Lets go of all whose closing someone may be waiting for.
    pub fn spawned(&mut self) {
        self.theirs[..if self.log.is_some() { 1 } else { 3 }].fill_with(|| None);
    }

    pub fn outputs(&self) -> impl Iterator<Item = (Stream, BorrowedFd<'_>)> {
        Stream::ALL.iter().zip(&self.outputs).filter_map(|(&stream, file)| Some((stream, file.as_ref()?.as_fd())))
    }

    /// Moves some output to the log, and says whether there was any.
    pub fn pump(&mut self, stream: Stream) -> bool {
        let (Some(log), Some(file)) = (&mut self.log, &self.outputs[stream as usize]) else { return false };
        let moved = if self.terminal { copy_terminal(file, log) } else { log.pump(stream, file, clock::wall()) };
        match moved {
            Ok(1..) => return true,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // A terminal that was hung up.
            _ => self.outputs[stream as usize] = None,
        }
        false
    }

    pub fn finish(mut self) {
        for &stream in Stream::ALL {
            (0..LAST_READS).find(|_| !self.pump(stream));
        }
        self.log.into_iter().for_each(|log| log.finish());
    }

    pub fn resize(&self, size: TerminalSize) {
        if let Some(ours) = self.outputs[0].as_ref().filter(|_| self.terminal) {
            _ = pty::resize(ours, size);
        }
    }

    /// Takes input that begins at `offset`. The reply comes once the program's pipe has taken it all.
    pub fn offer(&mut self, link: &mut Link, call: Call, offset: u64, mut bytes: Vec<u8>, end: bool) {
        let Some(input) = &mut self.input else { return link.reply(call, Err(Fault::NoInput)) };
        if let Some(earlier) = input.offered.take() {
            link.reply(earlier.call, Ok(input.offset));
        }
        match input.offset.checked_sub(offset).filter(|&repeated| repeated <= bytes.len() as u64) {
            Some(repeated) => bytes.drain(..repeated as usize),
            None => return link.reply(call, Ok(input.offset)),
        };
        input.offered = Some(Offer { call, bytes, end });
        self.feed(link);
    }

    pub fn blocked_input(&self) -> Option<BorrowedFd<'_>> {
        self.input.as_ref().filter(|input| input.offered.is_some())?.file.as_ref().map(AsFd::as_fd)
    }

    pub fn feed(&mut self, link: &mut Link) {
        let Some(input) = &mut self.input else { return };
        let Some(mut offer) = input.offered.take() else { return };
        while !offer.bytes.is_empty() {
            match input.file.as_ref().map(|mut file| file.write(&offer.bytes)) {
                Some(Ok(count @ 1..)) => {
                    input.offset += count as u64;
                    offer.bytes.drain(..count);
                }
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => return input.offered = Some(offer),
                _ => return link.reply(offer.call, Err(Fault::NoInput)),
            }
        }
        if let Some(mut closing) = input.file.take_if(|_| offer.end).filter(|_| self.terminal) {
            _ = closing.write(&[CONTROL_D; 2]);
        }
        link.reply(offer.call, Ok(input.offset));
    }

    /// Gives the call that was waiting, if any.
    pub fn cancel_input(&mut self) -> Option<Call> {
        self.input.as_mut()?.offered.take().map(|offer| offer.call)
    }
}

/// A terminal can't be spliced. Not inlined, so that only keepers with one touch the buffer's page.
#[inline(never)]
fn copy_terminal(mut terminal: &File, log: &mut LogWriter) -> io::Result<usize> {
    let mut buffer = [0; 4 << 10];
    terminal.read(&mut buffer).inspect(|&count| log.write(Stream::Stdout, &buffer[..count], clock::wall()))
}

//! The terminal of a command that was run with `-t` on this machine.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags},
    unistd,
};

use super::run::terminal_size;
use crate::{
    cli::{Result, error::Context, output},
    model::Stream,
    platform::{
        pty,
        terminal::{self, RawInput},
    },
};

const BUFFER_BYTES: usize = 4_096;

pub struct Pty {
    master: File,
    /// Every process has closed the other side. Closing ours too would send them SIGHUP.
    hung_up: bool,
    /// Until the command has it, since it may have to be sent again.
    slave: Option<File>,
    raw: Option<RawInput>,
    /// Read from our input, and not yet taken by the terminal.
    typed: Vec<u8>,
    input_ended: bool,
    mid_line: bool,
}

impl Pty {
    pub fn open() -> Result<Self> {
        let (master, slave) = pty::open(terminal_size()).to("open a terminal")?;
        terminal::imitate_input(&slave).to("set up the terminal")?;
        Ok(Self {
            master,
            hung_up: false,
            slave: Some(slave),
            raw: None,
            typed: Vec::new(),
            input_ended: false,
            mid_line: false,
        })
    }

    pub fn slave(&self) -> Option<BorrowedFd<'_>> {
        self.slave.as_ref().map(AsFd::as_fd)
    }

    /// The command has started: from here on, keys are its to interpret.
    pub fn begin(&mut self) -> Result {
        self.slave = None;
        self.raw = RawInput::begin().to("put the terminal in raw mode")?;
        Ok(())
    }

    /// Takes on the size of the caller's terminal.
    pub fn fit(&self) -> Result {
        pty::resize(&self.master, terminal_size()).to("resize the terminal")
    }

    pub fn wants_input(&self) -> bool {
        !self.hung_up && !self.input_ended && self.typed.is_empty()
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        let writing = if self.typed.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        (!self.hung_up).then(|| PollFd::new(self.master.as_fd(), PollFlags::POLLIN | writing))
    }

    /// Moves what it can each way. It never waits for the command, which may be waiting to write.
    pub fn pump(&mut self, input_ready: bool, master_ready: bool) -> Result {
        let master = &self.master;
        if input_ready {
            let mut buffer = [0; BUFFER_BYTES];
            match unistd::read(io::stdin(), &mut buffer) {
                Ok(amount @ 1..) => {
                    self.typed.extend(&buffer[..amount]);
                    self.mid_line = buffer[amount - 1] != b'\n';
                }
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                Ok(0) | Err(_) => {
                    // In the middle of a line, the first press only hands that line over.
                    let key = terminal::end_of_input(master).to("read the terminal's settings")?;
                    self.typed = vec![key; 1 + usize::from(self.mid_line)];
                    self.input_ended = true;
                }
            }
        }
        if !self.typed.is_empty()
            && let Ok(taken) = unistd::write(master, &self.typed)
        {
            self.typed.drain(..taken);
        }
        if master_ready {
            self.show()?;
        }
        Ok(())
    }

    /// Shows what the command wrote last.
    pub fn drain(&mut self) -> Result {
        while self.show()? {}
        Ok(())
    }

    /// Whether there was anything to show.
    fn show(&mut self) -> Result<bool> {
        let mut buffer = [0; BUFFER_BYTES];
        match unistd::read(&self.master, &mut buffer) {
            Ok(amount @ 1..) => output::write(Stream::Stdout, &buffer[..amount]).map(|()| true),
            Err(Errno::EAGAIN) => Ok(false),
            Ok(0) | Err(_) => {
                self.hung_up = true;
                Ok(false)
            }
        }
    }
}

//! Terminals: their size, raw mode, and new ones for attached commands.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    pty::{Winsize, openpty},
    sys::termios::{SetArg, SpecialCharacterIndices, Termios, cfmakeraw, tcgetattr, tcsetattr},
};

use crate::model::TerminalSize;

nix::ioctl_read_bad!(read_size, libc::TIOCGWINSZ, Winsize);
nix::ioctl_write_ptr_bad!(write_size, libc::TIOCSWINSZ, Winsize);

fn window(size: TerminalSize) -> Winsize {
    Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 }
}

/// `None` unless this is a terminal that knows its size.
pub fn size(terminal: impl AsFd) -> Option<TerminalSize> {
    let mut found = window(TerminalSize { rows: 0, columns: 0 });
    // SAFETY: the descriptor is open, and the call writes one `Winsize` to a place that holds one.
    unsafe { read_size(terminal.as_fd().as_raw_fd(), &mut found) }.ok()?;
    (found.ws_row > 0 && found.ws_col > 0).then_some(TerminalSize { rows: found.ws_row, columns: found.ws_col })
}

/// The kernel tells the terminal's foreground processes with SIGWINCH.
pub fn resize(terminal: impl AsFd, size: TerminalSize) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the call only reads the `Winsize`.
    unsafe { write_size(terminal.as_fd().as_raw_fd(), &window(size)) }?;
    Ok(())
}

/// A new terminal's master, which never blocks, and its slave. It is set up like standard input, if that is one.
pub fn open(size: TerminalSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let pair = openpty(&window(size), tcgetattr(io::stdin()).ok().as_ref())?;
    fcntl(&pair.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok((pair.master, pair.slave))
}

/// The key that ends input on this terminal: Ctrl-D unless it was changed.
pub fn end_of_input(terminal: impl AsFd) -> io::Result<u8> {
    Ok(tcgetattr(terminal)?.control_chars[SpecialCharacterIndices::VEOF as usize])
}

/// While this lives, standard input passes every key on untouched, Ctrl-C too.
pub struct RawInput(Termios);

impl RawInput {
    /// `None` if standard input is not a terminal.
    pub fn begin() -> io::Result<Option<Self>> {
        let Ok(before) = tcgetattr(io::stdin()) else { return Ok(None) };
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSADRAIN, &raw)?;
        Ok(Some(Self(before)))
    }
}

impl Drop for RawInput {
    fn drop(&mut self) {
        // This fails only when the terminal has hung up.
        tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.0).ok();
    }
}

//! The caller's terminal: its size and its modes.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use nix::{
    pty::Winsize,
    sys::termios::{SetArg, SpecialCharacterIndices, Termios, cfmakeraw, tcgetattr, tcsetattr},
};

use crate::model::TerminalSize;

nix::ioctl_read_bad!(read_size, libc::TIOCGWINSZ, Winsize);

/// `None` unless this is a terminal that knows its size.
pub fn size(terminal: impl AsFd) -> Option<TerminalSize> {
    let mut found = Winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the descriptor is open, and the call writes one `Winsize` to a place that holds one.
    unsafe { read_size(terminal.as_fd().as_raw_fd(), &mut found) }.ok()?;
    (found.ws_row > 0 && found.ws_col > 0).then_some(TerminalSize { rows: found.ws_row, columns: found.ws_col })
}

/// Gives a new terminal the modes of standard input, if that is one.
pub fn imitate_input(terminal: impl AsFd) -> io::Result<()> {
    Ok(tcgetattr(io::stdin()).iter().try_for_each(|modes| tcsetattr(&terminal, SetArg::TCSANOW, modes))?)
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

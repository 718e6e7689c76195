//! Staying with a command over TCP. Input and output go through the API by offset, and a lease
//! ends the work if this client goes away.

use std::{
    io::{self, ErrorKind, Read},
    sync::mpsc::{self, Sender},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;

use super::{
    CLIENT_LEASE, keep_renewing,
    run::{Ending, Launch, forwarded, terminal_size},
};
use crate::{
    cli::{Error, Result, error::Context, report::copy_stream, wait},
    client::{Client, Handle},
    model::{Container, LogQuery, Outcome, Reason, Stream, Until},
    platform::{interrupts::Interrupts, terminal::RawInput},
};

const INPUT_BYTES: usize = 64 << 10;
/// Before input is offered again to a command that took none.
const INPUT_PAUSE: Duration = Duration::from_millis(20);
const SIGNAL_PATIENCE: Duration = Duration::from_secs(5);

/// What the threads tell the main one, which alone owns the terminal and the exit.
enum Happened {
    Signal(Signal),
    Started,
    Finished(Outcome),
    Failed(Error),
}

pub fn attend(client: &Client, mut launch: Launch, tty: bool) -> Result<Ending> {
    let (alone, lease) = match &mut launch {
        Launch::Alone(request) => (true, *request.lease.get_or_insert(CLIENT_LEASE)),
        Launch::Inside(..) => (false, CLIENT_LEASE),
    };
    let request = launch.container();
    (request.stdin, request.terminal, request.lease) = (true, tty.then(terminal_size), Some(lease));
    let (id, name) = launch.send(&launch.call(client))?;
    let signals = Interrupts::hold(forwarded()).to("catch signals")?;
    let allocation = client.allocation(&id);
    let container = allocation.container(&name);
    let hasty = client.clone().with_patience(SIGNAL_PATIENCE).with_timeout(SIGNAL_PATIENCE);
    let hasty = hasty.allocation(&id).container(&name);

    let held = (alone.then(|| allocation.clone()), container.clone());
    // A lease that was lost shows in the outcome.
    keep_renewing(lease, move || drop((held.0.as_ref().map(|own| own.renew(None)), held.1.renew(None))));
    let (sender, inbox) = mpsc::channel();
    spawn(&sender, move |sender| {
        loop {
            sender.send(Happened::Signal(signals.take().to("read a signal")?.signal)).ok();
        }
    });
    spawn(&sender, move |sender| {
        if alone {
            wait::until(&allocation, Until::Active)?;
        }
        wait::until(&container, Until::Active)?;
        sender.send(Happened::Started).ok();
        Ok(Happened::Finished(converse(&container, sender)?))
    });

    let (mut raw, mut interrupted) = (None, false);
    loop {
        match inbox.recv().expect("this thread holds a sender") {
            Happened::Started if tty => drop(raw.insert(RawInput::begin().to("put the terminal in raw mode")?)),
            Happened::Started => {}
            Happened::Signal(Signal::SIGWINCH) => drop(tty.then(|| hasty.resize_terminal(terminal_size()))),
            Happened::Signal(signal) => {
                interrupted |= signal == Signal::SIGINT;
                if !hasty.signal(signal).is_ok_and(|container| container.started_at.is_some()) {
                    hasty.stop(None).ok();
                    return Ok(Ending::Cancelled(signal));
                }
            }
            Happened::Finished(outcome) => return Ok(Ending::Finished { outcome, interrupted }),
            Happened::Failed(error) => {
                hasty.stop(None).ok();
                return Err(error);
            }
        }
    }
}

fn spawn(sender: &Sender<Happened>, work: impl FnOnce(&Sender<Happened>) -> Result<Happened> + Send + 'static) {
    let sender = sender.clone();
    thread::spawn(move || sender.send(work(&sender).unwrap_or_else(Happened::Failed)).ok());
}

/// Carries input and output until the command has ended and all its output is shown.
fn converse(container: &Handle<Container>, sender: &Sender<Happened>) -> Result<Outcome> {
    let (fed, failures) = (container.clone(), sender.clone());
    thread::spawn(move || feed(&fed).map_err(|error| failures.send(Happened::Failed(error))).ok());
    thread::scope(|scope| {
        for stream in [Stream::Stdout, Stream::Stderr] {
            let query = LogQuery { stream: Some(stream), follow: true, ..Default::default() };
            scope.spawn(move || match copy_stream(container, query) {
                Ok(()) => {}
                // What the command would have got from writing there itself.
                Err(Error::Output(error)) if error.kind() == ErrorKind::BrokenPipe => {
                    container.signal(Signal::SIGPIPE).ok();
                }
                Err(error) => drop(sender.send(Happened::Failed(error))),
            });
        }
    });
    Ok(outcome_of(container.wait(Until::Finished)?))
}

/// Sends standard input until it ends, or the command takes no more.
fn feed(container: &Handle<Container>) -> Result {
    let (mut buffer, mut offset) = (vec![0; INPUT_BYTES], 0);
    loop {
        let amount = io::stdin().read(&mut buffer).to("read standard input")?;
        let (start, end) = (offset, offset + amount as u64);
        loop {
            let taken = match container.write_input(offset, &buffer[(offset - start) as usize..amount], amount == 0) {
                Ok(progress) => progress.offset.clamp(offset, end),
                Err(error) if error.code() == Some(crate::model::Code::Conflict) => return Ok(()),
                Err(error) => return Err(error.into()),
            };
            if std::mem::replace(&mut offset, taken) == taken && taken < end {
                thread::sleep(INPUT_PAUSE);
            }
            if offset == end {
                break;
            }
        }
        if amount == 0 {
            return Ok(());
        }
    }
}

pub fn outcome_of(container: Container) -> Outcome {
    container.outcome.unwrap_or_else(|| Outcome::without_status(Reason::Lost, "it finished with no outcome"))
}

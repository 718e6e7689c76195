//! Riding out an outage of the ResourceManager or of the file system.

use std::{
    fmt::Display,
    thread,
    time::{Duration, Instant},
};

use crate::model::Span;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A shorter outage is not worth a word.
const NOTICEABLE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Patience {
    /// `None` is for ever.
    pub most: Option<Duration>,
    /// Told once in each outage.
    pub warn: fn(String),
}

impl Patience {
    pub const NONE: Self = Self { most: Some(Duration::ZERO), warn: drop };

    pub fn lasts(&self, outage: Duration) -> bool {
        self.most.is_none_or(|most| outage < most)
    }

    /// Repeats a call for as long as it fails in a way that may pass.
    pub fn persist<T, E: Display>(
        &self,
        subject: impl Display,
        may_pass: impl Fn(&E) -> bool,
        mut call: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let (began, mut warned) = (Instant::now(), false);
        loop {
            let error = match call() {
                Err(error) if may_pass(&error) && self.lasts(began.elapsed()) => error,
                answer => return answer,
            };
            if began.elapsed() >= NOTICEABLE && !std::mem::replace(&mut warned, true) {
                let limit = self.most.map(|most| format!(" up to {}", Span(most))).unwrap_or_default();
                (self.warn)(format!("waiting{limit} for {subject}: {error}"));
            }
            thread::sleep((began.elapsed() / 2).clamp(FIRST_PAUSE, LONGEST_PAUSE));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_may_pass_is_tried_again_and_only_for_so_long() {
        let try_out = |most, answers: &[Result<u8, &'static str>]| {
            let mut answers = answers.iter().copied().cycle();
            Patience { most, warn: drop }.persist("it", |error| *error == "away", || answers.next().unwrap())
        };
        assert_eq!(try_out(None, &[Err("away"), Err("away"), Ok(7)]), Ok(7));
        assert_eq!(try_out(None, &[Err("away"), Err("refused"), Ok(7)]), Err("refused"));
        assert_eq!(try_out(Some(FIRST_PAUSE), &[Err("away")]), Err("away"));
        assert_eq!(try_out(Patience::NONE.most, &[Err("away"), Ok(7)]), Err("away"));
    }
}

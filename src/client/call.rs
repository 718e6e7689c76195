//! One request, and how it is tried again while the daemon is away.

use std::{
    io::Read,
    sync::atomic::Ordering,
    thread,
    time::{Duration, Instant},
};

use serde::{Serialize, de::DeserializeOwned};
pub use ureq::http::Method;
use ureq::{
    Body,
    http::{Request, Response, header},
};

use super::{Client, Error};
use crate::model::{Code, ErrorBody, Refusal, Size, Span, Until, limits};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A restart quicker than this is not worth a word.
const NOTICEABLE: Duration = Duration::from_secs(1);

/// Any request, for what the typed methods don't cover. Sending it again reuses its `Idempotency-Key`.
pub struct Call<'a> {
    client: &'a Client,
    method: Method,
    path: String,
    body: Option<(&'static str, Vec<u8>)>,
    key: Option<String>,
    repeatable: bool,
    waits: bool,
    timeout: Option<Duration>,
}

impl Client {
    /// Begins a request for a path such as `/v1/node`.
    pub fn call(&self, method: Method, path: impl Into<String>) -> Call<'_> {
        let repeatable = method != Method::POST;
        Call {
            client: self,
            method,
            path: path.into(),
            body: None,
            key: None,
            repeatable,
            waits: false,
            timeout: Some(self.timeout),
        }
    }
}

impl Call<'_> {
    /// Adds the fields of a struct, or a list of pairs, to the query.
    pub fn query(mut self, query: &impl Serialize) -> Self {
        let encoded = serde_urlencoded::to_string(query).expect("a query has only plain values");
        if !encoded.is_empty() {
            self.path.push(if self.path.contains('?') { '&' } else { '?' });
            self.path.push_str(&encoded);
        }
        self
    }

    /// Holds the answer back until `until` is reached, or for `timeout` at most.
    pub fn wait(self, until: Until, timeout: Duration) -> Self {
        let whole_millis = Span(timeout - Duration::from_nanos(u64::from(timeout.subsec_nanos() % 1_000_000)));
        self.lasting(timeout).query(&[("wait", until.to_string()), ("timeout", whole_millis.to_string())])
    }

    /// For an answer that the daemon may hold back this long.
    pub fn lasting(self, most: Duration) -> Self {
        Self { timeout: self.timeout.map(|own| own.saturating_add(most)), waits: true, ..self }
    }

    pub fn json(self, body: &impl Serialize) -> Self {
        let body = serde_json::to_vec(body).expect("a request has only strings for keys");
        Self { body: Some(("application/json", body)), ..self }
    }

    pub fn bytes(self, body: &[u8]) -> Self {
        Self { body: Some(("application/octet-stream", body.to_vec())), ..self }
    }

    /// Gives a POST that creates something a random `Idempotency-Key`, which makes it safe to repeat.
    pub fn keyed(self) -> Self {
        let mut key = [0; 16];
        getrandom::fill(&mut key).expect("Linux always has random bytes");
        Self { key: Some(hex::encode(key)), repeatable: true, ..self }
    }

    /// Marks a POST that does no harm when it arrives twice.
    pub fn repeatable(self) -> Self {
        Self { repeatable: true, ..self }
    }

    /// For an answer that may take any time.
    pub fn unhurried(self) -> Self {
        Self { timeout: None, ..self }
    }

    /// Sends it, and reads the answer as JSON.
    pub fn fetch<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let body = self.persist(|| self.read(self.attempt()?))?;
        Ok(serde_json::from_slice(&body)?)
    }

    /// Sends it, and leaves the body of a success to be read.
    pub(super) fn open(&self) -> Result<Response<Body>, Error> {
        self.persist(|| self.attempt())
    }

    fn persist<T>(&self, attempt: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
        let mut outage = Outage::default();
        loop {
            match attempt() {
                Ok(answer) => return Ok(answer),
                Err(error @ Error::Interrupted { .. }) if !self.repeatable => return Err(error),
                Err(error) => {
                    // A daemon that held the wait was up, so however many restarts it spans, each is an outage of its own.
                    if self.waits && matches!(error, Error::Interrupted { .. }) {
                        outage = Outage::default();
                    }
                    outage.pause(self.client, error)?;
                }
            }
        }
    }

    fn attempt(&self) -> Result<Response<Body>, Error> {
        let Client { agent, endpoint, token, reached, .. } = self.client;
        let (kind, body) = self.body.as_ref().map_or((None, &[][..]), |(kind, body)| (Some(*kind), body));
        if body.len() > limits::BODY_BYTES {
            let (size, most) = (Size(body.len() as u64).rounded(), Size(limits::BODY_BYTES as u64));
            return Err(Refusal::new(Code::TooLarge, format!("the request is {size}; the limit is {most}")).into());
        }
        let mut request = Request::builder().method(&self.method).uri(format!("{}{}", endpoint.origin(), self.path));
        if let Some(token) = token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        if let Some(key) = &self.key {
            request = request.header("idempotency-key", key);
        }
        if let Some(kind) = kind {
            request = request.header(header::CONTENT_TYPE, kind);
        }
        let sent = request.body(body).map_err(ureq::Error::from).and_then(|request| {
            let timed = agent.configure_request(request).timeout_per_read(self.timeout).timeout_per_write(self.timeout);
            agent.run(timed.build())
        });
        let sent = sent.map_err(|error| Error::of_transport(endpoint, error));
        if matches!(sent, Ok(_) | Err(Error::Interrupted { .. })) {
            reached.store(true, Ordering::Relaxed);
        }
        let response = sent?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        Err(match serde_json::from_slice::<ErrorBody>(&self.read(response)?) {
            Ok(body) => body.error.into(),
            Err(_) => Error::Foreign { endpoint: endpoint.to_string(), status: status.as_u16() },
        })
    }

    fn read(&self, response: Response<Body>) -> Result<Vec<u8>, Error> {
        let mut body = Vec::new();
        let read = response.into_body().into_reader().read_to_end(&mut body);
        read.map(|_| body).map_err(|error| Error::of_transport(&self.client.endpoint, error.into()))
    }
}

/// A run of failures that a restart of the daemon would explain.
#[derive(Default)]
pub(super) struct Outage {
    began: Option<Instant>,
    announced: bool,
}

impl Outage {
    /// Sleeps before the next try, or gives the error back if there should be none.
    pub(super) fn pause(&mut self, client: &Client, error: Error) -> Result<(), Error> {
        let lasted = self.began.get_or_insert_with(Instant::now).elapsed();
        if !error.is_transient() || !client.reached.load(Ordering::Relaxed) || lasted >= client.patience {
            return Err(error);
        }
        if let Some(observer) = client.observer.as_ref().filter(|_| lasted >= NOTICEABLE && !self.announced) {
            observer(&error);
            self.announced = true;
        }
        thread::sleep((lasted / 2).clamp(FIRST_PAUSE, LONGEST_PAUSE));
        Ok(())
    }
}

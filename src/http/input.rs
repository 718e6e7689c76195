//! What every handler does: read a body, a query or a header within its limits, and wait.

use std::time::Duration;

use actix_web::{
    HttpRequest,
    http::header,
    web::{self, Bytes, Payload},
};
use serde::{Deserialize, de::DeserializeOwned};
use utoipa::{
    IntoParams,
    openapi::{
        ObjectBuilder, Required, Type,
        path::{Parameter, ParameterBuilder, ParameterIn},
    },
};

use super::{access::Caller, errors::Answer};
use crate::model::{
    Code, Reason, Refusal, Size, Span, Until, limits,
    records::{Digest, Ending, Owner, Receipt},
    validate,
};

/// A body must arrive within this long.
const BODY_TIME: Duration = Duration::from_secs(60);
const KEY_BYTES: usize = 255;

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WaitQuery {
    pub wait: Option<Until>,
    /// After this long, answer with the state as it is.
    pub timeout: Option<Span>,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StopQuery {
    pub wait: Option<Until>,
    pub timeout: Option<Span>,
    /// The time from TERM to KILL.
    pub grace: Option<Span>,
}

impl WaitQuery {
    pub async fn wait<F: Future<Output = ()>>(&self, reached: impl FnOnce(Until) -> F) {
        match (self.wait, self.timeout) {
            (Some(until), Some(timeout)) => _ = tokio::time::timeout(timeout.0, reached(until)).await,
            (Some(until), None) => reached(until).await,
            (None, _) => {}
        }
    }
}

impl StopQuery {
    pub fn waiting(&self) -> WaitQuery {
        WaitQuery { wait: self.wait, timeout: self.timeout }
    }

    pub fn ending(&self, caller: &Caller, owner: &Owner) -> Ending {
        let by = &caller.sender.owner;
        let ending = Ending::given(Reason::Stopped, format!("stopped by {}", by.name)).by(&by.name);
        Ending { grace: self.grace.map(|span| span.0), taken: by != owner, ..ending }
    }
}

/// Says in the schema which calls honour the header.
pub struct IdempotencyKey;

impl IntoParams for IdempotencyKey {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let text = ObjectBuilder::new().schema_type(Type::String).min_length(Some(1)).max_length(Some(KEY_BYTES));
        let header = ParameterBuilder::new().name("Idempotency-Key").parameter_in(ParameterIn::Header);
        let meaning = "A request that is sent again with the same key gets the first answer, and starts nothing.";
        vec![header.required(Required::False).description(Some(meaning)).schema(Some(text)).build()]
    }
}

pub async fn body(request: &HttpRequest, payload: Payload, limit: usize) -> Answer<Bytes> {
    let too_large =
        || Refusal::new(Code::TooLarge, format!("the body is larger than the limit of {}", Size(limit as u64)));
    let length = request.headers().get(header::CONTENT_LENGTH).and_then(|text| text.to_str().ok()?.parse().ok());
    if length.is_some_and(|length: usize| length > limit) {
        return Err(too_large().into());
    }
    let read = tokio::time::timeout(BODY_TIME, payload.to_bytes_limited(limit)).await;
    let read = read.map_err(|_| Refusal::invalid(format!("the body did not arrive within {}", Span(BODY_TIME))))?;
    Ok(read
        .map_err(|_| too_large())?
        .map_err(|error| Refusal::invalid(format!("the body could not be read: {error}")))?)
}

impl Caller {
    pub fn query<T: DeserializeOwned>(&self) -> Answer<T> {
        let query = web::Query::<T>::from_query(self.request.query_string());
        Ok(query.map_err(|error| Refusal::invalid(error.to_string().replace("Query deserialize error", "query")))?.0)
    }

    pub async fn bytes(&self, payload: Payload, limit: usize) -> Answer<Bytes> {
        body(&self.request, payload, limit).await
    }

    /// The body of a request for new work. An empty one is more often a failed export than a wish for the defaults.
    pub async fn description(&self, payload: Payload, limit: usize) -> Answer<Bytes> {
        let body = Some(self.bytes(payload, limit).await?).filter(|body| !body.trim_ascii().is_empty());
        Ok(body.ok_or_else(|| Refusal::invalid("the body is empty; send `{}` to ask for the defaults"))?)
    }

    pub async fn json<T: DeserializeOwned>(&self, payload: Payload) -> Answer<T> {
        Ok(validate::decode(&self.bytes(payload, limits::SMALL_BODY_BYTES).await?)?)
    }

    /// From the `Idempotency-Key`, which belongs to one caller and one path.
    pub fn receipt(&self, body: &[u8]) -> Answer<Option<Receipt>> {
        let Some(key) = self.request.headers().get("idempotency-key") else { return Ok(None) };
        if key.is_empty() || key.len() > KEY_BYTES {
            return Err(Refusal::invalid(format!("an Idempotency-Key has 1 to {KEY_BYTES} bytes")).into());
        }
        let key = Digest::of([&self.sender.owner.uid.to_be_bytes(), self.request.path().as_bytes(), key.as_bytes()]);
        Ok(Some(Receipt { key, body: Digest::of([body]) }))
    }

    pub async fn saved_change(&self) -> Answer<()> {
        let unsaved =
            |refusal: Refusal| Refusal::new(refusal.code, format!("it was done, but a crash could undo it: {refusal}"));
        Ok(self.saved().await.map_err(unsaved)?)
    }

    /// What a caller has waited for is on disk before they hear of it, unless the disk has failed.
    pub async fn saved_if_awaited(&self, query: &WaitQuery) {
        if query.wait.is_some() {
            _ = self.saved().await;
        }
    }

    /// One that no other request has, for when the caller gave no key.
    pub fn unique_receipt(&self) -> Receipt {
        Receipt { key: Digest(self.board.take_run().0.into()), body: Digest::default() }
    }
}

pub fn signal_number(text: &str) -> Answer<i32> {
    let name = text.trim().to_ascii_uppercase();
    let named = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse::<nix::sys::signal::Signal>();
    let number = named
        .ok()
        .map(|signal| signal as i32)
        .or(name.parse().ok())
        .filter(|number| (1..=libc::SIGRTMAX()).contains(number));
    Ok(number.ok_or_else(|| Refusal::invalid(format!("signal: {text:?} is not a signal, such as HUP or 10")))?)
}

//! The one place where refusals become HTTP.

use actix_web::{
    HttpResponse, ResponseError,
    http::{StatusCode, header},
};

use crate::{
    actors::board::BoardError,
    model::{Code, ErrorBody, Refusal},
};

pub type Answer<T = HttpResponse> = Result<T, Refused>;

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Refused(#[from] pub Refusal);

impl From<BoardError> for Refused {
    fn from(error: BoardError) -> Self {
        Self(error.into())
    }
}

pub fn not_found(what: impl std::fmt::Display) -> Refused {
    Refusal::new(Code::NotFound, format!("there is no {what}")).into()
}

impl ResponseError for Refused {
    fn status_code(&self) -> StatusCode {
        match self.0.code {
            Code::Invalid => StatusCode::BAD_REQUEST,
            Code::Unauthorized => StatusCode::UNAUTHORIZED,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            Code::Conflict => StatusCode::CONFLICT,
            Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Code::ExceedsCapacity | Code::Unsatisfiable => StatusCode::UNPROCESSABLE_ENTITY,
            Code::QueueFull => StatusCode::TOO_MANY_REQUESTS,
            Code::Draining | Code::Unhealthy | Code::Retry => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status_code());
        match self.0.code {
            // A stranger gets no connection to keep.
            Code::Unauthorized => _ = response.insert_header((header::WWW_AUTHENTICATE, "Bearer")).force_close(),
            Code::Retry | Code::QueueFull => _ = response.insert_header((header::RETRY_AFTER, "1")),
            _ => {}
        }
        response.json(ErrorBody { error: self.0.clone() })
    }
}

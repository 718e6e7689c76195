//! A line in the daemon's log for each call that asks for a change. It never holds a body, a query or a header.

use std::{cell::Cell, fmt::Display, rc::Rc};

use actix_web::{
    HttpMessage, HttpRequest,
    dev::{Service, ServiceRequest, ServiceResponse},
    http::{Method, Uri},
};

use crate::{actors::Sender, model::records::Owner};

const PATH_BYTES: usize = 300;

/// It is written when dropped at the latest, so a caller who hangs up while waiting is on record too.
struct Line {
    method: Method,
    uri: Uri,
    /// Who called, and how they proved it. Taken when the line is written.
    caller: Cell<Option<(Owner, &'static str)>>,
}

impl Line {
    fn write(&self, result: impl Display) {
        let Some((owner, via)) = self.caller.take() else { return };
        let path = self.uri.path();
        let path = &path[..path.floor_char_boundary(PATH_BYTES)];
        // As `str`, the name and the path are quoted and escaped.
        tracing::info!(user = owner.name.as_str(), uid = owner.uid, %via, method = %self.method, path, %result, "audit");
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.write("hung-up");
    }
}

/// Middleware for the routes that change something.
pub fn record<S: Service<ServiceRequest, Response = ServiceResponse>>(
    request: ServiceRequest,
    service: &S,
) -> impl Future<Output = Result<ServiceResponse, S::Error>> + use<S> {
    let line = (request.method() != Method::GET).then(|| {
        Rc::new(Line { method: request.method().clone(), uri: request.uri().clone(), caller: Cell::new(None) })
    });
    if let Some(line) = &line {
        request.extensions_mut().insert(Rc::downgrade(line));
    }
    let response = service.call(request);
    async move {
        let response = response.await?;
        line.inspect(|line| line.write(response.status().as_u16()));
        Ok(response)
    }
}

fn line(request: &HttpRequest) -> Option<Rc<Line>> {
    request.extensions().get::<std::rc::Weak<Line>>()?.upgrade()
}

pub fn name_caller(request: &HttpRequest, sender: &Sender, via: &'static str) {
    line(request).inspect(|line| line.caller.set(Some((sender.owner.clone(), via))));
}

/// Writes the line now, with the id of what was made: the answer may wait until that has ended.
pub fn created(request: &HttpRequest, id: impl Display) {
    line(request).inspect(|line| line.write(format_args!("created:{id}")));
}

//! Hadoop's "simple" authentication, in which a caller is whoever it says it is, and the access lists.

use std::{
    future::{Ready, ready},
    sync::Arc,
};

use actix_web::{FromRequest, HttpRequest, HttpResponse, dev::Payload, http::header};
use url::form_urlencoded;

use super::{Node, WebError};
use crate::yarn::{data::Application, ids::ApplicationId};

const COOKIE: &str = "hadoop.auth";

pub struct Caller {
    name: String,
    pub node: Node,
}

fn field(form: &str, name: &str) -> Option<String> {
    form_urlencoded::parse(form.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into())
}

impl FromRequest for Caller {
    type Error = WebError;
    type Future = Ready<Result<Self, WebError>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let node = request.app_data::<Node>().expect("the server was given the node").clone();
        let cookies = request.headers().get_all(header::COOKIE).filter_map(|value| value.to_str().ok());
        let mut cookies = cookies.flat_map(|line| line.split(';')).filter_map(|pair| pair.trim().split_once('='));
        let signed_in =
            cookies.find(|(name, _)| *name == COOKIE).and_then(|(_, form)| field(form.trim_matches('"'), "u"));
        let name = field(request.query_string(), "user.name").or(signed_in).or(node.settings.web.anonymous.clone());
        ready(name.map(|name| Self { name, node }).ok_or(WebError::Anonymous))
    }
}

impl Caller {
    pub fn may_see(&self, application: &Application) -> bool {
        let administrators = self.node.settings.web.administrators.as_ref();
        administrators.is_none_or(|acl| acl.admits(&self.name) || application.may_be_seen_by(&self.name))
    }

    pub fn may_list(&self, application: &Application) -> bool {
        !self.node.settings.web.filter_lists || self.may_see(application)
    }

    /// An application whose logs the caller may read.
    pub fn application(&self, id: ApplicationId) -> Result<Arc<Application>, WebError> {
        let application = self.node.registry.lock().application(id).ok_or_else(|| WebError::Unknown(id.to_string()))?;
        if self.may_see(&application) { Ok(application) } else { Err(WebError::Forbidden(self.name.clone())) }
    }
}

/// Hadoop's clients need each of these fields. There is no signature, as the cookie proves no more than `user.name` did.
pub async fn sign_in(caller: Caller) -> HttpResponse {
    let name: String = form_urlencoded::byte_serialize(caller.name.as_bytes()).collect();
    let cookie = format!("{COOKIE}=\"u={name}&p={name}&t=simple&e={}\"; Path=/; HttpOnly", i64::MAX);
    HttpResponse::Ok().insert_header((header::SET_COOKIE, cookie)).finish()
}

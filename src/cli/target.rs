//! What an ID on the command line stands for.

use std::{fmt, str::FromStr};

use super::{Error, Result};
use crate::{
    client::{Client, Handle},
    model::{
        Allocation, ApplicationId, Code, Container, ContainerState, ListQuery, Name, Order, ParseError, Refusal,
        Selection, yarn_ids,
    },
};

/// An ID as it was typed: `42`, `42/main`, `app-42`, `web` or `web/main`.
#[derive(Debug, Clone)]
pub struct Id {
    head: Name,
    container: Option<Name>,
}

impl FromStr for Id {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (head, container) = match text.trim().split_once('/') {
            Some((head, container)) => (head, Some(container)),
            None => (text.trim(), None),
        };
        let refuse = |_| ParseError(format!("{text:?} is not an id such as 42, 42/main or app-42, nor a name"));
        Ok(Self {
            head: head.parse().map_err(refuse)?,
            container: container.map(str::parse).transpose().map_err(refuse)?,
        })
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.head)?;
        self.container.iter().try_for_each(|name| write!(f, "/{name}"))
    }
}

/// Ids stay text, since YARN's are not numbers.
#[derive(Debug, Clone)]
pub enum Target {
    Allocation(String),
    Container(String, Name),
    Application(String),
}

impl Id {
    /// The application on a cluster that it names, and the task or allocation after any slash.
    pub fn on_cluster(&self) -> Option<(yarn_ids::ApplicationId, Option<&Name>)> {
        Some((self.head.as_str().parse().ok()?, self.container.as_ref()))
    }

    /// The same, for a command that takes only a whole application there.
    pub fn whole_on_cluster(&self) -> Result<Option<yarn_ids::ApplicationId>> {
        match self.on_cluster() {
            Some((id, Some(_))) => Err(Error::Usage(format!("on a cluster this takes a whole application: give {id}"))),
            found => Ok(found.map(|(id, _)| id)),
        }
    }

    /// Only a name costs a request. It means an application, else an allocation.
    pub fn resolve(&self, client: &Client) -> Result<Target> {
        let head = self.head.as_str();
        let whole = if head.bytes().all(|byte| byte.is_ascii_digit()) || head.starts_with("container_") {
            Target::Allocation(head.into())
        } else if head.parse::<ApplicationId>().is_ok() {
            Target::Application(head.into())
        } else if self.container.is_some() {
            self.named_allocation(client)?
        } else {
            match client.application(head).get() {
                Ok(application) => Target::Application(application.id.to_string()),
                Err(error) if error.code() == Some(Code::NotFound) => self.named_allocation(client)?,
                Err(error) => return Err(error.into()),
            }
        };
        match (whole, &self.container) {
            (Target::Allocation(id), Some(name)) => Ok(Target::Container(id, name.clone())),
            (_, Some(_)) => Err(self.not("an allocation's container")),
            (whole, None) => Ok(whole),
        }
    }

    /// The live allocation of this name, else the newest. An array's name means its application.
    fn named_allocation(&self, client: &Client) -> Result<Target> {
        for (state, limit) in [(Selection::Live, 2), (Selection::All, 1)] {
            let (name, limit) = (Some(self.head.clone()), Some(limit));
            let page =
                client.allocations(&ListQuery { name, state, order: Order::Newest, limit, ..Default::default() })?;
            match (&page.allocations[..], page.arrays.first()) {
                ([task, ..], _) if task.index.is_some() => {
                    return Ok(Target::Application(task.application.to_string()));
                }
                ([], Some(array)) => return Ok(Target::Application(array.application.to_string())),
                ([], None) => {}
                ([only], _) => return Ok(Target::Allocation(only.id.to_string())),
                ([one, other, ..], _) => {
                    let (name, one, other) = (&self.head, one.id, other.id);
                    return Err(Error::Usage(format!("both {other} and {one} are named {name}: give an id")));
                }
            }
        }
        let message = format!("no application or allocation is named {}", self.head);
        Err(Error::Client(Refusal::new(Code::NotFound, message).into()))
    }

    pub fn not(&self, wanted: &str) -> Error {
        Error::Usage(format!("{self} is not {wanted}; `wharf ps` lists ids"))
    }

    pub fn allocation_id(&self, client: &Client) -> Result<String> {
        match self.resolve(client)? {
            Target::Allocation(id) => Ok(id),
            _ => Err(self.not("an allocation")),
        }
    }

    pub fn allocation(&self, client: &Client) -> Result<Handle<Allocation>> {
        Ok(client.allocation(self.allocation_id(client)?))
    }

    /// An allocation stands for its one unfinished container.
    pub fn container(&self, client: &Client) -> Result<Handle<Container>> {
        match self.resolve(client)? {
            Target::Container(id, name) => Ok(client.allocation(id).container(name)),
            Target::Allocation(id) => {
                let allocation = client.allocation(id);
                let mut live = allocation.get()?.containers;
                live.retain(|container| container.state != ContainerState::Finished);
                match &live[..] {
                    [only] => Ok(allocation.container(&only.name)),
                    [] => Err(Error::Usage(format!("{self} has no unfinished container"))),
                    [one, ..] => {
                        Err(Error::Usage(format!("{self} has several containers: name one, as in {}", one.id)))
                    }
                }
            }
            Target::Application(_) => Err(self.not("a container")),
        }
    }
}

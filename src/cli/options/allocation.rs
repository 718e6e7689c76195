//! What an allocation asks for, and how it is scheduled.

use clap::Args;

use super::one_of;
use crate::{
    cli::{Error, Result},
    model::{
        AllocationRequest, Class, Constraints, Cpu, GPU, Name, OnPreempt, ParseError, ResourceRequest, Size, Span,
    },
};

#[derive(Args)]
#[command(next_help_heading = "Resources")]
pub struct ResourceOptions {
    /// Cores, such as 0.5 or 2. New work gets 1 by default, and a reservation 0
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    cpu: Option<Cpu>,
    /// A hard limit on memory, such as 256M or 1.5G. Without one, none is reserved
    #[arg(long, visible_alias = "memory", value_name = "SIZE", allow_hyphen_values = true)]
    mem: Option<Size>,
    /// GPUs, which it finds in CUDA_VISIBLE_DEVICES
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    gpu: Option<u32>,
    /// Units of a countable resource that the node declares
    #[arg(long = "resource", value_name = "NAME=N", value_parser = named_count)]
    named: Vec<(Name, u32)>,
}

/// Reads `NAME=N`.
pub fn named_count(text: &str) -> Result<(Name, u32), ParseError> {
    let refuse = || ParseError(format!("{text:?} is not a name and a whole number, such as licence=2"));
    let (name, count) = text.split_once('=').ok_or_else(refuse)?;
    let name = name.trim().to_ascii_lowercase();
    if ["cpu", "mem", "memory", "memory_bytes"].contains(&name.as_str()) {
        return Err(ParseError(format!("{name} is not a countable resource: use --cpu or --mem")));
    }
    Ok((name.parse()?, count.trim().parse().map_err(|_| refuse())?))
}

impl ResourceOptions {
    pub fn request(self) -> Result<ResourceRequest> {
        let mut request = ResourceRequest { cpu: self.cpu, memory: self.mem, ..Default::default() };
        let named = self.named.into_iter().map(|(name, count)| (name.to_string(), count));
        for (name, count) in named.chain(self.gpu.map(|count| (GPU.into(), count))) {
            if request.named.insert(name.clone(), count).is_some() {
                return Err(Error::Usage(format!("the resource {name} is given twice")));
            }
        }
        Ok(request)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Scheduling")]
pub struct AllocationOptions {
    #[command(flatten)]
    resources: ResourceOptions,
    /// Make --cpu a ceiling, and not only a weight
    #[arg(long, help_heading = "Resources")]
    cpu_cap: bool,

    /// Fill idle capacity, and yield it to guaranteed work
    #[arg(long)]
    opportunistic: bool,
    /// What happens to opportunistic work when its place is needed
    #[arg(long, value_name = "ACTION", ignore_case = true, value_parser = one_of!(OnPreempt))]
    on_preempt: Option<OnPreempt>,
    /// A service: keep it off transient nodes
    #[arg(long)]
    long_lived: bool,
    /// Never share a node with another allocation of yours in this group
    #[arg(long, value_name = "GROUP")]
    apart: Option<Name>,
    /// Higher goes first. Only an administrator may go above 0
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// How long it is likely to run: a hint for estimates and backfill
    #[arg(long, value_name = "DURATION")]
    expect: Option<Span>,
    /// Give up if it is not granted in this time
    #[arg(long, value_name = "DURATION")]
    queue_timeout: Option<Span>,
    /// End it unless it is renewed this often. A command that stays in the foreground renews it
    #[arg(long, value_name = "DURATION")]
    lease: Option<Span>,
    /// How long its processes outlive an absent daemon
    #[arg(long, value_name = "DURATION")]
    leak_grace: Option<Span>,
    /// Join the application of this name or id. A new name opens one
    #[arg(long, value_name = "NAME")]
    app: Option<Name>,
    /// A label to search by
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
}

impl AllocationOptions {
    pub fn request(self) -> Result<AllocationRequest> {
        Ok(AllocationRequest {
            application: self.app,
            resources: self.resources.request()?,
            cpu_cap: self.cpu_cap,
            class: if self.opportunistic { Class::Opportunistic } else { Class::Guaranteed },
            on_preempt: self.on_preempt.unwrap_or_default(),
            constraints: Constraints { long_lived: self.long_lived.then_some(true), apart: self.apart },
            tags: self.tags,
            priority: self.priority.unwrap_or_default(),
            expect: self.expect,
            queue_timeout: self.queue_timeout,
            lease: self.lease,
            leak_grace: self.leak_grace,
            ..Default::default()
        })
    }
}

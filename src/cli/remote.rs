//! The flags that say how to reach a server, and the commands that only ask it something.

use std::{
    io::{Write, stdout},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::{Value, json};
use tonic_health::pb::health_check_response::ServingStatus;

use crate::{
    client::{Connection, Target, refusal},
    server::{Address, proto},
    tensor::{Dtype, Encoding},
    text,
};

const DEFAULT_SERVER: &str = "127.0.0.1:50051";

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct Remote {
    /// HOST:PORT or unix:PATH.
    #[arg(long, env = "TENSORSPLICE_SERVER", value_name = "ADDRESS")]
    pub server: Option<Address>,

    /// Use TLS, trusting the system's authorities.
    #[arg(long)]
    tls: bool,

    /// Use TLS, trusting the authorities in this PEM file.
    #[arg(long, env = "TENSORSPLICE_CA", value_name = "FILE")]
    ca: Option<PathBuf>,

    /// Use TLS, and show this PEM certificate.
    #[arg(long, env = "TENSORSPLICE_CERT", value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,

    /// The certificate's PEM private key.
    #[arg(long, env = "TENSORSPLICE_KEY", value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,

    /// Send the first bearer token in this file.
    #[arg(long, env = "TENSORSPLICE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Give up after this long [default: 5s for health and describe, else none]
    #[arg(long, value_name = "TIME", value_parser = text::positive_time)]
    timeout: Option<Duration>,
}

impl Remote {
    /// Runs some work against the server, within the timeout.
    pub fn with<T>(
        &self,
        default_timeout: Option<Duration>,
        work: impl AsyncFnOnce(&Target) -> Result<T>,
    ) -> Result<T> {
        let target = Target {
            address: self.server.clone().unwrap_or(Address::Tcp(DEFAULT_SERVER.to_owned())),
            tls: self.tls || self.ca.is_some() || self.cert.is_some(),
            ca: self.ca.clone(),
            identity: self.cert.clone().zip(self.key.clone()),
            token_file: self.token_file.clone(),
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = tokio::task::LocalSet::new().block_on(&runtime, async {
            let Some(limit) = self.timeout.or(default_timeout) else { return work(&target).await };
            let outcome = tokio::time::timeout(limit, work(&target)).await.ok();
            outcome
                .with_context(|| format!("{} did not answer within {limit:?}", target.address))?
        });
        // A name lookup that hangs must not outlast the timeout.
        runtime.shutdown_background();
        outcome
    }

    fn ask<T>(&self, question: impl AsyncFnOnce(Connection) -> Result<T>) -> Result<T> {
        self.with(Some(Duration::from_secs(5)), async |target| {
            question(target.connect().await?).await
        })
    }

    pub fn health(&self) -> Result<()> {
        let health = self.ask(async |server| server.health.map_err(refusal))?;
        let status = health.as_str_name();
        ensure!(health == ServingStatus::Serving, "the server is {status}");
        Ok(writeln!(stdout(), "{status}")?)
    }
}

#[derive(Args)]
pub struct Describe {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    remote: Remote,
}

impl Describe {
    pub fn run(self) -> Result<()> {
        let reply = self.remote.ask(async |mut server| server.describe().await)?;
        let text = if self.json { format!("{:#}\n", as_json(&reply)) } else { as_text(&reply) };
        Ok(stdout().write_all(text.as_bytes())?)
    }
}

fn dtype(number: i32) -> &'static str {
    Dtype::from_number(number).map_or("unknown", Dtype::name)
}

fn encoding(table: &proto::TableInfo) -> Option<&'static str> {
    match table.encoding() {
        proto::Encoding::Unspecified => None,
        proto::Encoding::Int8Rowwise => Some(Encoding::Int8Rowwise.name()),
        proto::Encoding::Int4Rowwise => Some(Encoding::Int4Rowwise.name()),
    }
}

fn device(device: proto::Device) -> &'static str {
    if device == proto::Device::Cuda { "cuda" } else { "cpu" }
}

fn as_text(reply: &proto::DescribeResponse) -> String {
    let (limits, size) = (reply.limits.unwrap_or_default(), bytesize::ByteSize);
    let mut lines = vec![
        format!("tensorsplice {}", reply.version),
        format!(
            "memory budget {}, largest message {}",
            size(limits.memory_budget_bytes),
            size(limits.max_message_bytes)
        ),
        format!("shared memory {}", if reply.shared_memory { "on" } else { "off" }),
    ];
    for proto::DeviceInfo { name, description, workers, .. } in &reply.devices {
        lines.push(format!("device {name}: {description}, {workers} workers"));
    }
    for table @ proto::TableInfo { name, shape, keyed, .. } in &reply.tables {
        let keyed = if *keyed { ", with keys" } else { "" };
        let stored = encoding(table).map_or(String::new(), |name| format!(", as {name}"));
        lines.push(format!(
            "table {name}: {} {shape:?}{stored}{keyed}, on {}",
            dtype(table.dtype),
            device(table.device())
        ));
    }
    for recipe in &reply.recipes {
        lines.push(format!("recipe {}: gives {}", recipe.name, recipe.outputs.join(", ")));
        for input @ proto::RecipeInput { name, shape, lod_levels, .. } in &recipe.inputs {
            let lod =
                if *lod_levels > 0 { format!(", LoD levels: {lod_levels}") } else { String::new() };
            lines.push(format!("  {name}: {} {shape:?}{lod}", dtype(input.dtype)));
        }
    }
    lines.join("\n") + "\n"
}

fn as_json(reply: &proto::DescribeResponse) -> Value {
    let limits = reply.limits.unwrap_or_default();
    let devices = reply.devices.iter().map(
        |each| json!({"name": each.name, "description": each.description, "workers": each.workers}),
    );
    let tables = reply.tables.iter().map(|each| {
        json!({"name": each.name, "dtype": dtype(each.dtype), "shape": each.shape, "encoding": encoding(each), "keyed": each.keyed, "device": device(each.device())})
    });
    let recipes = reply.recipes.iter().map(|recipe| {
        let inputs = recipe.inputs.iter().map(|each| {
            json!({"name": each.name, "dtype": dtype(each.dtype), "shape": each.shape, "lod_levels": each.lod_levels})
        });
        json!({"name": recipe.name, "inputs": inputs.collect::<Value>(), "outputs": recipe.outputs})
    });
    json!({
        "version": reply.version,
        "memory_budget_bytes": limits.memory_budget_bytes,
        "max_message_bytes": limits.max_message_bytes,
        "shared_memory": reply.shared_memory,
        "devices": devices.collect::<Value>(),
        "tables": tables.collect::<Value>(),
        "recipes": recipes.collect::<Value>(),
    })
}

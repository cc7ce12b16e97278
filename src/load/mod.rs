//! A load generator that checks every reply, on one thread. It is bounded in count and in time.

mod options;
mod region;
mod scenario;
mod stream;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use hdrhistogram::Histogram;
pub use options::Options;
use prost::Message;
pub use scenario::Scenario;
use serde::Serialize;
use tokio::{sync::Semaphore, task::JoinSet, time::timeout};

use self::{
    region::Region,
    scenario::{Case, Reply, Table},
};
use crate::{
    client::{Client, Connection, Target, refusal},
    selftest::generate::Generator,
    server::proto,
};

/// How long the requests in flight at the end get to finish.
const GRACE: Duration = Duration::from_secs(60);
/// A caller that has failed this often in a row is failing at once, and gives up.
const MAX_FAILURES: u32 = 1000;

#[derive(Serialize)]
pub struct Report {
    /// Those that were answered.
    pub requests: u64,
    pub errors: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_error: Option<String>,
    pub seconds: f64,
    pub requests_per_second: f64,
    /// Of outputs.
    pub bytes_per_second: f64,
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
    pub p999_seconds: f64,
    pub max_seconds: f64,
    pub kernel_p50_seconds: f64,
}

#[derive(Clone)]
enum Channel {
    Unary(Client),
    Stream(Rc<stream::Shared>),
}

struct Tally {
    latency_ns: Histogram<u64>,
    kernel_ns: Histogram<u64>,
    output_bytes: u64,
    errors: u64,
    first_error: Option<String>,
}

struct Load {
    scenario: Scenario,
    tables: Vec<Rc<Table>>,
    generator: RefCell<Generator>,
    vary_batch: bool,
    /// Empty if each request is drawn afresh.
    prepared: Vec<Rc<Case>>,
    region: Option<Region>,
    start: Instant,
    end: Instant,
    count: u64,
    check_every: u64,
    started: Cell<u64>,
    /// The time between arrivals, and a permit for each that is due.
    arrivals: Option<(Duration, Arc<Semaphore>)>,
    tally: RefCell<Tally>,
}

pub async fn run(target: &Target, options: &Options) -> Result<Report> {
    let Options { scenario, vary_batch, .. } = *options;
    let mut first = target.connect().await?;
    let tables = tables(&mut first, options).await?;
    let mut generator = Generator::new(fastrand::u64(..));
    let (batch_sizes, variants) = (scenario.batch_sizes(vary_batch), scenario.variants(vary_batch));
    let largest = scenario.case(&mut generator, &tables, *batch_sizes.end())?.output_bytes();
    // Spread evenly, so that every load has the same mean size.
    let case = |at: u64| {
        let step = (2 * at + 1) * (batch_sizes.end() + 1 - batch_sizes.start()) / (2 * variants);
        scenario.case(&mut generator, &tables, batch_sizes.start() + step).map(Rc::new)
    };
    let mut prepared: Vec<_> = (0..variants).map(case).collect::<Result<_>>()?;
    generator.rng.shuffle(&mut prepared);
    let mut channels = Vec::new();
    for at in 0..options.connections.min(options.concurrency) {
        let client = if at == 0 { first.client.clone() } else { target.connect().await?.client };
        channels.push(match options.stream {
            true => Channel::Stream(stream::Shared::open(client)),
            false => Channel::Unary(client),
        });
    }
    let region = match options.shared_memory {
        true => Some(Region::register(&mut first.client, options.concurrency, largest).await?),
        false => None,
    };
    let (start, histogram) = (Instant::now(), Histogram::new(3)?);
    let end = start + options.duration;
    let load = Rc::new(Load {
        scenario,
        tables,
        generator: RefCell::new(generator),
        vary_batch,
        prepared,
        region,
        start,
        end,
        count: options.count,
        check_every: options.check_every,
        started: Cell::new(0),
        arrivals: options
            .rate
            .map(|rate| arrivals(start, end, Duration::from_secs_f64(1.0 / rate))),
        tally: RefCell::new(Tally {
            latency_ns: histogram.clone(),
            kernel_ns: histogram,
            output_bytes: 0,
            errors: 0,
            first_error: None,
        }),
    });
    let mut callers = JoinSet::new();
    for (slot, channel) in (0..options.concurrency).zip(channels.iter().cycle()) {
        callers.spawn_local(Rc::clone(&load).call_on(channel.clone(), slot));
    }
    let all_ended = async {
        while let Some(ended) = callers.join_next().await {
            ended??;
        }
        anyhow::Ok(start.elapsed().as_secs_f64())
    };
    let seconds = timeout(options.duration + GRACE, all_ended).await;
    if let Some(region) = &load.region {
        // A server that has gone has no regions.
        let _ = timeout(GRACE, region.unregister(&mut first.client)).await;
    }
    let seconds = seconds
        .ok()
        .with_context(|| format!("replies were still missing {GRACE:?} after the end"))??;
    Ok(load.tally.borrow().report(seconds))
}

async fn tables(connection: &mut Connection, options: &Options) -> Result<Vec<Rc<Table>>> {
    let (names, script) = options.scenario.tables();
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let description = connection.describe().await?;
    let table = |name: &str| {
        let found = description.tables.iter().find(|table| table.name == name);
        let found =
            found.with_context(|| format!("the server has no table {name}; {script} makes it"))?;
        let (&[rows @ 1..=i64::MAX, columns], false) = (&found.shape[..], found.keyed) else {
            bail!("table {name} must have rank 2, some rows and no keys")
        };
        let mut table = Table { rows: rows as u64, columns: columns as usize, tensor: None };
        options.tables.iter().try_for_each(|folder| table.read(folder, name))?;
        Ok(Rc::new(table))
    };
    names.iter().map(String::as_str).map(table).collect()
}

/// Gives out a permit as each arrival is due. It has a thread, since tokio's timers are coarser than
/// a small call's whole latency.
fn arrivals(start: Instant, end: Instant, gap: Duration) -> (Duration, Arc<Semaphore>) {
    let permits = Arc::new(Semaphore::new(0));
    let given = Arc::clone(&permits);
    thread::spawn(move || {
        let mut due = start;
        while due < end && Arc::strong_count(&given) > 1 {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            given.add_permits(1);
            due += gap;
        }
        thread::sleep(end.saturating_duration_since(Instant::now()));
        given.close();
    });
    (gap, permits)
}

impl Load {
    /// The next request's number and, at a fixed rate, when it was due.
    async fn next_turn(&self) -> Option<(u64, Option<Instant>)> {
        if let Some((_, permits)) = &self.arrivals {
            permits.acquire().await.ok()?.forget();
        }
        let number = self.started.replace(self.started.get() + 1);
        let due = self.arrivals.as_ref().map(|(gap, permits)| {
            if number + 1 >= self.count {
                permits.close();
            }
            self.start + gap.mul_f64(number as f64)
        });
        (number < self.count && Instant::now() < self.end).then_some((number, due))
    }

    fn case(&self, number: u64) -> Result<Rc<Case>> {
        if let Some(at) = (number as usize).checked_rem(self.prepared.len()) {
            return Ok(Rc::clone(&self.prepared[at]));
        }
        let generator = &mut *self.generator.borrow_mut();
        let rows = generator.rng.u64(self.scenario.batch_sizes(self.vary_batch));
        self.scenario.case(generator, &self.tables, rows).map(Rc::new)
    }

    /// One caller's loop. A failed call is counted, but a wrong reply ends the load.
    async fn call_on(self: Rc<Self>, mut channel: Channel, slot: u32) -> Result<()> {
        let (mut shared, mut failures) = (Vec::new(), 0);
        while failures < MAX_FAILURES
            && let Some((number, due)) = self.next_turn().await
        {
            let case = self.case(number)?;
            let output_regions = self.region.iter().map(|region| region.slot(slot)).collect();
            let request = proto::RunRequest { output_regions, ..case.request.clone() };
            let sent = due.unwrap_or_else(Instant::now);
            let outcome = match &mut channel {
                Channel::Unary(client) => client
                    .run(request)
                    .await
                    .map(|reply| reply.into_inner().into())
                    .map_err(refusal),
                Channel::Stream(stream) => stream.call(number, request).await,
            };
            let (latency, tally) = (sent.elapsed(), &mut *self.tally.borrow_mut());
            let Ok(Reply { response, data }) = outcome.map_err(|cause| tally.fail(&cause)) else {
                failures += 1;
                continue;
            };
            if number.is_multiple_of(self.check_every) {
                if let Some(region) = &self.region {
                    shared.resize(case.output_bytes(), 0);
                    region.read(slot, &mut shared)?;
                }
                case.check(&response.outputs, if self.region.is_some() { &shared } else { &data })?;
            }
            tally.latency_ns.record(latency.as_nanos() as u64)?;
            tally.kernel_ns.record(response.stats.unwrap_or_default().kernel_ns)?;
            tally.output_bytes += case.output_bytes() as u64;
            failures = 0;
        }
        Ok(())
    }
}

impl Tally {
    fn fail(&mut self, cause: &anyhow::Error) {
        self.errors += 1;
        self.first_error.get_or_insert_with(|| format!("{cause:#}"));
    }

    fn report(&self, seconds: f64) -> Report {
        let (requests, latency) =
            (self.latency_ns.len(), |part| self.latency_ns.value_at_quantile(part) as f64 / 1e9);
        Report {
            requests,
            errors: self.errors,
            first_error: self.first_error.clone(),
            seconds,
            requests_per_second: requests as f64 / seconds,
            bytes_per_second: self.output_bytes as f64 / seconds,
            p50_seconds: latency(0.5),
            p90_seconds: latency(0.9),
            p99_seconds: latency(0.99),
            p999_seconds: latency(0.999),
            max_seconds: latency(1.0),
            kernel_p50_seconds: self.kernel_ns.value_at_quantile(0.5) as f64 / 1e9,
        }
    }
}

/// One `RunRequest`, or so many `StreamRequest`s, each behind its length. ghz tries that form first,
/// and can misread a bare message as it.
pub fn payload(scenario: Scenario, messages: Option<u32>, ids_below: u64) -> Result<Vec<u8>> {
    let table = Rc::new(Table { rows: ids_below, columns: 0, tensor: None });
    let tables = vec![table; scenario.tables().0.len()];
    let mut generator = Generator::new(1);
    let mut request = || {
        scenario
            .case(&mut generator, &tables, *scenario.batch_sizes(false).end())
            .map(|case| case.request)
    };
    let Some(messages) = messages else { return Ok(request()?.encode_length_delimited_to_vec()) };
    let mut bytes = Vec::new();
    for id in 1..=u64::from(messages) {
        let body = Some(proto::stream_request::Body::Run(request()?));
        proto::StreamRequest { id, body }.encode_length_delimited(&mut bytes)?;
        ensure!(bytes.len() <= 1 << 30, "that many messages would be over 1 GiB");
    }
    Ok(bytes)
}

//! A seeded simulation of the real budget, queue and jobs on a paused clock. Callers keep the server
//! overloaded, and cancel, expire and stall; the backend fails and panics.

use std::{
    cell::RefCell,
    panic::resume_unwind,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;
use smallvec::smallvec;
use tokio::{
    sync::{Notify, oneshot},
    task::{JoinSet, LocalSet},
    time::{Instant, sleep, timeout},
};

use super::{
    job::{Done, Job, Owner, SharedJob, run_batch},
    queue::{Queue, Turn},
};
use crate::{
    backend::{Target, Task, Work, Worker},
    error::{Reason, Result, error},
    memory::{Account, Budget, Pool, Reservation},
    metrics::{DeviceMetrics, OpLabel},
    plan::{Fill, Move, Pass, Pattern, Place, Plan, Primitive, RowMap},
};

const BUDGET: u64 = 10_000;
const PART_BYTES: u64 = 512;
const STALL_TIMEOUT: Duration = Duration::from_millis(100);
const LOAD_TIME: Duration = Duration::from_secs(20);
/// A starved request waits until the load ends, which is ten times this.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

fn ticks(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// Small, and refused rather than kept waiting.
    Unary,
    Small,
    /// Small on the wire, but with a large result.
    Swelling,
    /// Most of the budget.
    Large,
}

struct World {
    budget: Arc<Budget>,
    /// Each request comes on any of these.
    connections: Vec<Arc<Account>>,
    /// The least that a swelling request needs; the most is twice this.
    swollen_bytes: u64,
    queue: RefCell<Queue<Job<()>, Arc<SharedJob<()>>>>,
    queued: Notify,
    /// Jobs that have been queued, less those answered or dropped.
    live_jobs: Arc<AtomicU32>,
    outcomes: RefCell<Vec<(Kind, Result<(), Reason>)>>,
}

/// Holds the job's reservation, and checks that a caller who waits is not forgotten.
struct Caller {
    sender: Option<oneshot::Sender<Result<Reservation>>>,
    reservation: Option<Reservation>,
    live_jobs: Arc<AtomicU32>,
}

impl Owner for Caller {
    fn is_waiting(&self) -> bool {
        self.sender.as_ref().is_some_and(|sender| !sender.is_closed())
    }

    fn finish(mut self: Box<Self>, outcome: Result<Done>) {
        let reservation = self.reservation.take().unwrap();
        let _ = self.sender.take().unwrap().send(outcome.map(|_| reservation));
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        assert!(
            !self.is_waiting() || std::thread::panicking(),
            "a job was dropped while its caller waited"
        );
        self.live_jobs.fetch_sub(1, Relaxed);
    }
}

struct Faulty(Rng);

impl Worker<()> for Faulty {
    fn run(&mut self, _: &mut [Task<'_, ()>]) -> Result<()> {
        match self.0.u8(..100) {
            0 => Err(error!(DeviceFault, "a planted fault")),
            1 => resume_unwind(Box::new("a planted panic")),
            _ => Ok(()),
        }
    }
}

fn filling(bytes: u64) -> Work<()> {
    let fill = Move::new(None, Place { slot: 0, offset: 0, row_stride: 1 }, 1, []);
    let primitive =
        Primitive::new(Pattern::new(vec![Pass::mapped(vec![fill], Fill::ZERO)]), |_| ());
    let maps = smallvec![RowMap::range(0, 0, bytes)];
    let plan = Plan::bind(Arc::new(primitive), maps, smallvec![], smallvec![bytes]).unwrap();
    let output = Pool::new(0).take(plan.buffer_bytes() as usize).unwrap();
    Work::new(Arc::new(plan), smallvec![], output, smallvec![Target::Buffer(0)]).unwrap()
}

impl World {
    async fn hold(&self, kind: Kind, reservation: &mut Reservation, bytes: u64) -> Result<()> {
        match kind {
            Kind::Unary => reservation.try_hold(bytes)?,
            _ => reservation.hold(bytes).await?,
        }
        assert!(reservation.bytes() >= bytes && self.budget.reserved() <= BUDGET);
        Ok(())
    }

    /// An upload or a download, of which one in fifty stalls.
    async fn transfer(rng: &mut Rng) -> Result<()> {
        let time = if rng.u8(..50) == 0 { Duration::MAX } else { ticks(rng.u64(..8)) };
        timeout(STALL_TIMEOUT, sleep(time)).await.map_err(|_| error!(Stalled, "a planted stall"))
    }

    async fn request(&self, kind: Kind, rng: &mut Rng) -> Result<()> {
        let first = if kind == Kind::Large { rng.u64(9000..9600) } else { rng.u64(1..30) };
        let total = if kind == Kind::Swelling {
            self.swollen_bytes + rng.u64(..self.swollen_bytes)
        } else {
            first
        };
        let connection = &self.connections[rng.usize(..self.connections.len())];
        let mut reservation = self.budget.reservation_for(connection);
        self.hold(kind, &mut reservation, first).await?;
        Self::transfer(rng).await?;
        self.hold(kind, &mut reservation, total).await?;

        let (sender, receiver) = oneshot::channel();
        self.live_jobs.fetch_add(1, Relaxed);
        let live_jobs = Arc::clone(&self.live_jobs);
        let caller = Caller { sender: Some(sender), reservation: Some(reservation), live_jobs };
        let job = Job::new(filling(total / 2), OpLabel::UNKNOWN, Box::new(caller));
        match job.work.plan().parts(PART_BYTES) {
            parts if parts.len() > 1 => {
                let count = parts.len();
                self.queue.borrow_mut().push_shared(SharedJob::new(job, parts), count);
            }
            _ => self.queue.borrow_mut().push_whole(job, total / 2),
        }
        self.queued.notify_one();
        let mut reservation = receiver.await.expect("every job that is awaited is answered")?;
        reservation.shrink_to(total / 2);
        Self::transfer(rng).await
    }

    async fn call_until(self: Rc<Self>, end: Instant, kind: Kind, mut rng: Rng) {
        while Instant::now() < end {
            // A cancellation and an expiry both drop the request, wherever it has got to.
            let (patience, impatient) = match rng.u8(..10) {
                0 => (ticks(rng.u64(..30)), true),
                _ => (LONGEST_WAIT, false),
            };
            let outcome = timeout(patience, self.request(kind, &mut rng)).await;
            assert!(outcome.is_ok() || impatient, "a {kind:?} request starved");
            let outcome = outcome.map_or(Err(Reason::Cancelled), |ran| ran.map_err(|e| e.reason()));
            self.outcomes.borrow_mut().push((kind, outcome));
            sleep(ticks(if kind == Kind::Large { rng.u64(..400) } else { 1 })).await;
        }
    }

    async fn work(self: Rc<Self>, mut worker: Faulty) {
        let metrics = DeviceMetrics::new("simulated");
        loop {
            let turn = self.queue.borrow_mut().take();
            let Some(turn) = turn else {
                self.queued.notified().await;
                continue;
            };
            self.queued.notify_one();
            sleep(ticks(1)).await;
            match turn {
                Turn::Batch(mut jobs) => run_batch(&mut worker, &metrics, &mut jobs),
                Turn::Part(job, index) => job.run_part(index, &mut worker, &metrics),
            }
        }
    }
}

async fn simulate(seed: u64) -> Vec<(Kind, Result<(), Reason>)> {
    let mut rng = Rng::with_seed(seed);
    let world = Rc::new(World {
        budget: Budget::new(BUDGET),
        connections: (0..[1, 3, 8, 40][seed as usize % 4]).map(|_| Arc::default()).collect(),
        swollen_bytes: [400, 600, 1500][seed as usize % 3],
        queue: RefCell::new(Queue::new(2 * PART_BYTES)),
        queued: Notify::new(),
        live_jobs: Arc::default(),
        outcomes: RefCell::default(),
    });
    let (mut workers, mut callers) = (JoinSet::new(), JoinSet::new());
    for _ in 0..rng.usize(1..4) {
        workers.spawn_local(Rc::clone(&world).work(Faulty(rng.fork())));
    }
    let end = Instant::now() + LOAD_TIME;
    for (kind, most) in [(Kind::Unary, 4), (Kind::Small, 8), (Kind::Swelling, 12), (Kind::Large, 2)]
    {
        for _ in 0..rng.usize(1..=most) {
            callers.spawn_local(Rc::clone(&world).call_until(end, kind, rng.fork()));
        }
    }
    callers.join_all().await;
    sleep(LONGEST_WAIT).await;
    assert!(workers.try_join_next().is_none(), "seed {seed}: a worker ended");
    assert!(world.queue.borrow().is_empty());
    assert_eq!((world.live_jobs.load(Relaxed), world.budget.reserved()), (0, 0), "seed {seed}");
    assert!(world.connections.iter().all(|connection| connection.held_bytes() == 0));
    // Nothing is left waiting or half counted: the whole budget can be had at once.
    world.budget.reservation().try_hold(BUDGET).unwrap();
    world.outcomes.take()
}

#[tokio::test(start_paused = true)]
async fn every_job_ends_once_none_starves_and_the_budget_returns_to_zero() {
    let mut reasons = Vec::new();
    for seed in 0..12 {
        let outcomes = LocalSet::new().run_until(simulate(seed)).await;
        for kind in [Kind::Unary, Kind::Small, Kind::Swelling, Kind::Large] {
            let served = outcomes.iter().filter(|&&outcome| outcome == (kind, Ok(()))).count();
            assert!(served >= 10, "seed {seed}: only {served} {kind:?} requests were served");
        }
        reasons.extend(outcomes.into_iter().filter_map(|(_, outcome)| outcome.err()));
    }
    use Reason::*;
    for planted in [Cancelled, Stalled, Overloaded, DeviceFault, Internal] {
        assert!(reasons.contains(&planted), "the simulation never met {planted:?}");
    }
}

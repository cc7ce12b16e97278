//! Writes, renames, deletes, links and fails files at random, with calls beside it.
//!
//! Each table has a writer, whose steps are spread over time among the others' and the keeper's. The
//! writers keep to what the manual asks: the halves of a pair follow each other within seconds, or
//! by a copy that shows, and pushes that follow each other at once are whole, and in one order.

use std::{
    collections::{HashMap, VecDeque},
    os::unix::fs::FileExt,
};

use fastrand::Rng;

use super::*;
use crate::{
    catalog::loader::Job,
    engine::{Config, DeviceKind, Draft, Engine, Wanted},
    tensor::{Input, Payload},
};

const TICK: Duration = Duration::from_millis(100);
const SHARDS: [&str; 2] = ["s-00001-of-00002.safetensors", "s-00002-of-00002.safetensors"];
/// The tables of each writer. The last writes the recipe, which gathers from them all.
const TABLES: [&[&str]; 5] = [&["a"], &["p"], &["s"], &["x", "y"], &[]];

type Files = Vec<(&'static str, Vec<u8>)>;

fn files(writer: usize, version: i64) -> Files {
    match writer {
        0 => vec![("a.npy", npy(plain(version)))],
        1 => vec![("p.keys.npy", npy(keys(version))), ("p.npy", npy(rows(version)))],
        2 => vec![
            (SHARDS[0], bundle([("s", rows(version))])),
            (SHARDS[1], bundle([("s.keys", keys(version))])),
        ],
        3 => {
            let tensors = [("x", rows(version)), ("x.keys", keys(version)), ("y", plain(version))];
            vec![("m.safetensors", bundle(tensors))]
        }
        _ => vec![("r.toml", recipe(&TABLES.concat()))],
    }
}

enum Step {
    Wait(Duration),
    /// With its line in the story that a failure prints.
    Do(String, Box<dyn FnOnce()>),
    /// This version's last byte is in place.
    Written(i64),
}

struct Simulation {
    scene: Scene,
    engine: Engine,
    rng: Rng,
    /// Each writer's steps, and when it takes the next.
    writers: [(VecDeque<Step>, Instant); 5],
    is_reversed: [bool; 5],
    job: Option<Job>,
    last_version: i64,
    release: i64,
    /// For each version that was written whole: its writer, or none for all, and its release.
    written: HashMap<i64, (Option<usize>, i64)>,
    /// The release that each version was begun in.
    begun: HashMap<i64, i64>,
    served: [i64; 5],
    changes_served: usize,
    start: Instant,
    story: String,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        lease::DENIED.set(seed % 2 == 1);
        let scene = Scene::new(&(0..5).flat_map(|writer| files(writer, 1)).collect::<Files>());
        let mut simulation = Self {
            engine: Engine::start(&Config::unbounded(Some(DeviceKind::Cpu), 1)).unwrap(),
            rng: Rng::with_seed(seed),
            writers: [(); 5].map(|()| (VecDeque::new(), scene.now)),
            start: scene.now,
            story: format!("seed {seed}\n"),
            scene,
            is_reversed: [false; 5],
            job: None,
            last_version: 1,
            release: 1,
            written: HashMap::from([(1, (None, 1))]),
            begun: HashMap::new(),
            served: [1; 5],
            changes_served: 0,
        };
        simulation.run(10.0, false);
        assert!(simulation.scene.keeper.is_ready());
        simulation
    }

    fn tell(&mut self, event: String) {
        self.story += &format!("{:6.1} s: {event}\n", (self.scene.now - self.start).as_secs_f64());
    }

    fn pause(&mut self, longest: f64) -> Step {
        let seconds = [0.0, 0.0, 0.2, 0.7, longest / 3.0, longest][self.rng.usize(..6)];
        Step::Wait(Duration::from_secs_f64(seconds))
    }

    /// One of the ways that a file arrives.
    fn arrival(&mut self, path: PathBuf, bytes: Vec<u8>) -> Vec<Step> {
        let name = path.file_name().unwrap().display().to_string();
        let version = self.last_version;
        let say = |what: &str| format!("{name} of version {version} is {what}");
        let (target, is_renamed) = match self.rng.u8(..6) {
            0 | 1 => {
                return vec![Step::Do(say("renamed in"), Box::new(move || put(&path, &bytes)))];
            }
            2 => {
                // A link to a file elsewhere, under a name of its own.
                let stored = self.scene.root.path().join(format!("{version}-{name}"));
                let link = move || {
                    fs::write(&stored, bytes).unwrap();
                    relink(&path, stored);
                };
                return vec![Step::Do(say("linked to"), Box::new(link))];
            }
            3 => (path.with_file_name(format!(".{name}.Xq3Fz9")), true),
            _ => (path.clone(), false),
        };
        // At its full length from the start, as a mapped file is, or cut short first, as by `cp`.
        let (truncate, (sender, receiver)) = (self.rng.bool(), std::sync::mpsc::channel());
        let (start, written) = (bytes[..bytes.len() - 8].to_vec(), target.clone());
        let begin = move || {
            if !is_renamed && written.is_symlink() {
                fs::remove_file(&written).unwrap();
            }
            let mut options = fs::File::options();
            let file = options.write(true).create(true).truncate(truncate).open(written).unwrap();
            file.write_all_at(&start, 0).unwrap();
            sender.send(file).unwrap();
        };
        let end = move || {
            let file = receiver.recv().unwrap();
            file.write_all_at(&bytes, 0).and_then(|()| file.set_len(bytes.len() as u64)).unwrap();
            drop(file);
            if is_renamed {
                fs::rename(target, path).unwrap();
            }
        };
        let begin = Step::Do(
            say(if is_renamed { "being copied" } else { "being written" }),
            Box::new(begin),
        );
        vec![begin, self.pause(36.0), Step::Do(say("finished"), Box::new(end))]
    }

    fn draw(&mut self, writer: usize) -> Vec<Step> {
        self.last_version += 1;
        let (version, folder) =
            (self.last_version, self.scene.root.path().join(self.release.to_string()));
        self.begun.insert(version, self.release);
        let mut files = files(writer, version);
        let turns_round = self.rng.u8(..4) == 0;
        self.is_reversed[writer] ^= turns_round;
        if self.is_reversed[writer] {
            files.reverse();
        }
        let (path, mut bytes) = (folder.join(files[0].0), files[0].1.clone());
        let backup = self.scene.root.path().join(format!("backup-{version}"));
        let (way, story) = (self.rng.u8(..14), format!("{} of version {version}", files[0].0));
        let spoil: Box<dyn FnOnce()> = match way {
            0 if writer < 4 => Box::new(move || drop(fs::remove_file(path))),
            1 => Box::new(move || put(&path, &bytes[..bytes.len() / 2])),
            2 if files.len() == 2 => Box::new(move || put(&path, &bytes)),
            2 | 3 => {
                bytes = match writer {
                    3 if self.rng.bool() => bundle([("x", rows(version)), ("y", plain(version))]),
                    3 => bundle([("y", plain(version))]),
                    4 => recipe(&["a", "mistyped"]),
                    _ => b"junk".to_vec(),
                };
                Box::new(move || put(&path, &bytes))
            }
            4 => {
                return vec![
                    Step::Wait(4 * SETTLE),
                    Step::Do(
                        story + " gets a hard link",
                        Box::new(move || drop(fs::hard_link(path, backup))),
                    ),
                ];
            }
            _ => {
                let mut steps = vec![Step::Wait(u32::from(turns_round) * 4 * SETTLE)];
                for (name, bytes) in files {
                    steps.push(self.pause(3.0));
                    steps.extend(self.arrival(folder.join(name), bytes));
                }
                steps.extend([Step::Written(version), self.pause(6.0)]);
                return steps;
            }
        };
        let spoil = Step::Do(format!("{story} is spoilt in way {way}"), spoil);
        vec![Step::Wait(4 * SETTLE), spoil, Step::Wait(Duration::from_secs(32))]
    }

    fn swap(&mut self, may_be_broken: bool) {
        self.last_version += 1;
        let version = self.last_version;
        let mut all: Files = (0..5).flat_map(|writer| files(writer, version)).collect();
        if may_be_broken && self.rng.u8(..3) == 0 {
            let at = self.rng.usize(..all.len());
            all[at].1.truncate(20);
        }
        self.scene.release(&version.to_string(), &all);
        self.tell(format!("the folder is swapped for version {version}"));
        self.release = version;
        self.written.insert(version, (None, version));
        // A swap is a push too, and the next does not begin within the same moment.
        self.writers.iter_mut().for_each(|(_, due)| *due = (*due).max(self.scene.now + 4 * SETTLE));
    }

    fn run(&mut self, seconds: f64, is_stormy: bool) {
        for tick in 0..Duration::from_secs_f64(seconds).div_duration_f64(TICK) as u32 {
            self.scene.now += TICK;
            (0..5).for_each(|writer| self.write(writer, is_stormy));
            if is_stormy && self.rng.u16(..500) == 0 {
                self.swap(true);
            }
            self.keep(tick % 5 == 0, is_stormy);
        }
    }

    fn write(&mut self, writer: usize, is_stormy: bool) {
        while self.writers[writer].1 <= self.scene.now {
            match self.writers[writer].0.pop_front() {
                None if is_stormy => self.writers[writer].0 = self.draw(writer).into(),
                None => return,
                Some(Step::Wait(time)) => self.writers[writer].1 = self.scene.now + time,
                Some(Step::Do(story, action)) => {
                    self.tell(story);
                    action();
                }
                Some(Step::Written(version)) => {
                    self.written.insert(version, (Some(writer), self.begun[&version]));
                }
            }
        }
    }

    /// What the server's two threads do, with a job that takes its time and may fail.
    fn keep(&mut self, scans: bool, may_fail: bool) {
        let (keeper, now) = (&mut self.scene.keeper, self.scene.now);
        if let Some(job) = self.job.as_mut().filter(|_| self.rng.u8(..3) == 0) {
            match job.next() {
                Some(Ok(edit)) if may_fail && self.rng.u8(..8) == 0 => {
                    keeper.finish(Err(writers::io_failure(&edit)), now);
                }
                Some(outcome) => keeper.finish(outcome, now),
                None => {
                    keeper.end_job();
                    self.job = None;
                }
            }
        }
        if scans {
            keeper.scan(now);
            self.job = keeper.advance(now).or(self.job.take());
        }
        if let Some(snapshot) = keeper.take_snapshot() {
            self.engine.catalog.fill(snapshot);
            self.call();
        }
    }

    fn call(&mut self) {
        let ids = Input::bare(Payload::Data(integers(Dtype::Int64, &IDS).data));
        let work = Wanted::Recipe("r".into());
        let draft = Draft { work, inputs: vec![ids], device: None, output_regions: Vec::new() };
        let Ok((request, _)) = self.engine.resolve(draft, None) else {
            return assert!(!self.scene.keeper.is_ready(), "a working recipe was broken");
        };
        let outputs = self.engine.run_all(vec![request]).remove(0).unwrap().outputs;
        let versions: Vec<i64> = outputs.iter().map(|output| version_of(&output.data)).collect();
        self.tell(format!("the reply is of versions {versions:?}"));
        assert_eq!(versions[3], versions[4], "one file's tables changed apart");
        let release = |(version, writer): (&i64, usize)| {
            let (by, release) = self.written.get(version).expect("a version that was never whole");
            assert!(by.is_none_or(|by| by == writer));
            *release
        };
        let releases: Vec<i64> = versions.iter().zip([0, 1, 2, 3, 3]).map(release).collect();
        assert!(releases.iter().all(|&each| each == releases[0]), "a swap was served in part");
        self.changes_served +=
            versions.iter().zip(self.served).filter(|(new, old)| *new != old).count();
        self.served = versions.try_into().unwrap();
    }

    /// Lets the writers finish, and has each write a sound version.
    fn mend(&mut self) -> [i64; 5] {
        self.run(120.0, false);
        self.last_version += 1;
        let version = self.last_version;
        self.written.insert(version, (None, self.release));
        for (name, bytes) in (0..5).flat_map(|writer| files(writer, version)) {
            self.scene.put(name, bytes);
        }
        self.run(5.0, false);
        [version; 5]
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.story);
        }
    }
}

#[test]
fn every_reply_is_of_one_whole_version_and_a_sound_folder_is_served_in_the_end() {
    let seeds: u64 = std::env::var("SEEDS").map_or(50, |count| count.parse().unwrap());
    let mut changes_served = 0;
    // In the two extra seeds, a half is written twice in place by a writer who cannot be seen.
    for seed in (0..seeds).chain([125, 523]) {
        let mut simulation = Simulation::new(seed);
        simulation.run(200.0, true);
        let last = simulation.mend();
        assert_eq!((simulation.served, simulation.scene.faults()), (last, vec![]));
        changes_served += simulation.changes_served;
    }
    assert!(changes_served > 20 * seeds as usize, "{changes_served}");
}

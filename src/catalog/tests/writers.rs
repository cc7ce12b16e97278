//! Files that are written in place, replaced while they are read, moved, or cannot be read.

use std::{io, os::unix::fs::FileExt};

use super::*;
use crate::catalog::loader::Failure;

#[test]
fn a_file_is_not_read_while_a_writer_remains_whoever_owns_it() {
    for is_owner in [true, false] {
        lease::DENIED.set(!is_owner);
        let mut scene = Scene::serving(&[("t.npy", npy(plain(1)))]);
        let (path, new) = (scene.path("t.npy"), npy(plain(2)));
        let (writer, times) =
            (fs::File::options().write(true).open(&path).unwrap(), fs::metadata(&path).unwrap());
        writer.write_all_at(&new[..new.len() - 8], 0).unwrap();
        // A second writer comes and goes, and so does a reader.
        drop(fs::File::options().write(true).open(&path).unwrap());
        fs::read(&path).unwrap();
        scene.wait(20.0);
        scene.settles_on("t 1", &["still has it open"]);
        writer.write_all_at(&new, 0).unwrap();
        writer.set_modified(times.modified().unwrap()).unwrap();
        drop(writer);
        scene.settles_on("t 2", &[]);
    }
}

/// The kernel gives the two opens of a file that has no watch yet as one event.
#[test]
fn a_new_file_is_not_read_when_one_of_two_who_opened_it_has_gone() {
    lease::DENIED.set(true);
    for (first_name, other_writes, pause) in
        [("t.npy", false, 20.0), (".t.npy", false, 20.0), ("t.npy", true, 2.0)]
    {
        let mut scene = Scene::serving(&[]);
        let (path, bytes) = (scene.path(first_name), npy(plain(1)));
        let writer = fs::File::create(&path).unwrap();
        drop(fs::File::options().read(true).write(other_writes).open(&path).unwrap());
        writer.set_len(bytes.len() as u64).unwrap();
        writer.write_all_at(&bytes[..bytes.len() - 8], 0).unwrap();
        fs::rename(path, scene.path("t.npy")).unwrap();
        scene.wait(pause);
        assert_eq!(scene.versions(), "");
        writer.write_all_at(&bytes, 0).unwrap();
        drop(writer);
        scene.wait(4.0);
        scene.settles_on("t 1", &[]);
    }
}

#[test]
fn closes_that_were_heard_as_one_do_not_hold_a_file_for_ever() {
    lease::DENIED.set(true);
    for (open_for, delay) in [(0.0, 35.0), (1.0, 0.0)] {
        let mut scene = Scene::serving(&[("t.npy", npy(plain(1)))]);
        let (hidden, bytes) = (scene.path(".t.npy"), npy(plain(2)));
        let first = fs::File::create(&hidden).unwrap();
        first.write_all_at(&bytes, 0).unwrap();
        // An event between the two opens keeps them apart.
        fs::write(scene.path("README"), "").unwrap();
        let second = fs::File::options().write(true).open(&hidden).unwrap();
        scene.wait(open_for);
        drop((first, second));
        fs::rename(hidden, scene.path("t.npy")).unwrap();
        scene.wait(delay);
        scene.settles_on("t 2", &[]);
    }
}

#[test]
fn a_reader_does_not_hold_back_a_file_that_was_renamed_into_place() {
    lease::DENIED.set(true);
    let mut scene = Scene::serving(&[("t.npy", npy(plain(1)))]);
    fs::write(scene.path(".new"), npy(plain(2))).unwrap();
    pass_a_clock_tick();
    fs::rename(scene.path(".new"), scene.path("t.npy")).unwrap();
    let _reader = fs::File::open(scene.path("t.npy")).unwrap();
    scene.settles_on("t 2", &[]);
}

#[test]
fn a_file_that_is_being_read_is_finished_and_served_and_then_the_newest() {
    let mut scene = Scene::serving(&[("t.npy", npy(plain(1)))]);
    scene.put("t.npy", npy(plain(2)));
    scene.wait(0.5);
    scene.scan();
    let job = scene.keeper.advance(scene.now).unwrap();
    for version in 3..6 {
        scene.put("t.npy", npy(plain(version)));
        scene.wait(1.0);
    }
    job.for_each(|outcome| scene.keeper.finish(outcome, scene.now));
    scene.publish();
    assert_eq!(scene.versions(), "t 2");
    scene.keeper.end_job();
    scene.settles_on("t 5", &[]);
}

#[test]
fn a_file_that_is_replaced_at_every_scan_is_loaded_but_not_one_that_is_written() {
    let mut scene = Scene::serving(&[("t.npy", npy(plain(1)))]);
    let mut served = Vec::new();
    for version in 2..8 {
        match version < 5 {
            true => fs::write(scene.path("t.npy"), npy(plain(version))).unwrap(),
            false => scene.put("t.npy", npy(plain(version))),
        }
        scene.wait(0.5);
        served.push(scene.version("t").unwrap());
    }
    assert_eq!(served, [1, 1, 1, 1, 6, 7]);
}

#[test]
fn a_file_that_is_written_while_it_is_read_is_not_served() {
    let mut scene = Scene::serving(&[("t.npy", npy(plain(1)))]);
    scene.put("t.npy", npy(plain(2)));
    scene.wait(0.5);
    scene.scan();
    let job = scene.keeper.advance(scene.now).unwrap();
    let (writer, new) =
        (fs::File::options().write(true).open(scene.path("t.npy")).unwrap(), npy(plain(3)));
    writer.write_all_at(&new[..new.len() - 8], 0).unwrap();
    job.for_each(|outcome| scene.keeper.finish(outcome, scene.now));
    scene.keeper.end_job();
    scene.settles_on("t 1", &[]);
    writer.write_all_at(&new, 0).unwrap();
    drop(writer);
    scene.settles_on("t 3", &[]);
}

#[test]
fn a_failed_read_is_tried_again_less_and_less_often() {
    let mut scene = Scene::serving(&[("t.npy", npy(plain(1)))]);
    scene.put("t.npy", npy(plain(2)));
    let mut tries = Vec::new();
    for _ in 0..40 {
        scene.scan();
        let Some(job) = scene.keeper.advance(scene.now) else { continue };
        tries.push(scene.now);
        job.for_each(|edit| scene.keeper.finish(Err(io_failure(&edit.ok().unwrap())), scene.now));
        scene.keeper.end_job();
    }
    let waits: Vec<u64> = tries.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()).collect();
    assert_eq!(waits, [1, 2, 4, 8]);
    scene.settles_on("t 1", &["Input/output error"]);
    scene.wait(16.0);
    scene.settles_on("t 2", &[]);
}

pub fn io_failure(edit: &crate::catalog::state::Edit) -> Box<Failure> {
    let source = edit.tables.iter().find_map(|(_, table)| table.clone()).unwrap().source;
    Box::new(Failure { source, cause: io::Error::from(rustix::io::Errno::IO).into() })
}

#[test]
fn a_link_or_a_new_name_reads_nothing_again() {
    let mut scene = Scene::serving(&[("m.safetensors", bundle([("t", plain(1))]))]);
    let first = scene.snapshot.table("t").unwrap().data.clone();
    fs::hard_link(scene.path("m.safetensors"), scene.root.path().join("backup")).unwrap();
    scene.wait(2.0);
    fs::rename(scene.path("m.safetensors"), scene.path("n.safetensors")).unwrap();
    scene.settles_on("t 1", &[]);
    assert_eq!(scene.snapshot.table("t").unwrap().data.as_ptr(), first.as_ptr());
}

#[test]
fn a_table_that_moves_to_another_file_is_served_throughout() {
    for name in ["a.safetensors", "z.safetensors"] {
        let mut scene = Scene::serving(&[("t.npy", npy(plain(1))), ("README", vec![])]);
        scene.put(name, bundle([("t", plain(2))]));
        scene.remove("t.npy");
        let served = [(); 2].map(|()| {
            scene.wait(0.5);
            scene.versions()
        });
        assert_eq!(served, ["t 1", "t 2"]);
        scene.remove(name);
        scene.settles_on("", &[]);
    }
}

#[test]
fn a_broken_file_keeps_its_tables_while_other_changes_go_ahead() {
    let both = |version| bundle([("a", plain(version)), ("b", plain(version))]);
    let mut scene = Scene::serving(&[("m.safetensors", both(1)), ("t.npy", npy(plain(1)))]);
    scene.put("m.safetensors", both(2)[..150].to_vec());
    scene.put("t.npy", npy(plain(2)));
    scene.settles_on("a 1, b 1, t 2", &["m.safetensors: it is truncated"]);
}

#[test]
fn a_folder_that_is_missing_or_empty_keeps_its_tables_and_recipes() {
    let mut scene = Scene::serving(&[("t.npy", npy(plain(1))), ("r.toml", recipe(&["t"]))]);
    let current = scene.root.path().join("current");
    scene.release("unmounted", &[(".gitkeep", vec![])]);
    scene.settles_on("t 1", &["it has no table files", "it has no recipe files"]);
    relink(&current, "nowhere");
    scene.settles_on("t 1", &["cannot be listed"; 2]);
    relink(&current, "1");
    scene.settles_on("t 1", &[]);
    ["t.npy", "r.toml"].into_iter().for_each(|file| scene.remove(file));
    scene.settles_on("t 1", &["it has no table files", "it has no recipe files"]);
    assert!(scene.snapshot.recipe("r").is_ok());
}

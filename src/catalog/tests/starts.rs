//! When a server that has just started is ready.

use super::*;

fn truncated() -> Vec<u8> {
    npy(plain(1))[..80].to_vec()
}

fn is_ready_on(files: &[(&str, Vec<u8>)]) -> bool {
    let mut scene = Scene::new(files);
    scene.wait(10.0);
    scene.keeper.is_ready()
}

#[test]
fn it_is_ready_once_what_its_recipes_use_has_loaded() {
    let (table, uses) = (|| ("t.npy", npy(plain(1))), |table| ("r.toml", recipe(&[table])));
    let (stray_table, stray_recipe) = (|| ("s.npy", truncated()), || ("s.toml", b"?".to_vec()));
    assert!(is_ready_on(&[]));
    assert!(is_ready_on(&[table(), ("u.safetensors", bundle([("t", plain(1))]))]));
    assert!(is_ready_on(&[table(), uses("t"), stray_table(), stray_recipe()]));
    assert!(!is_ready_on(&[table(), stray_table()]));
    assert!(!is_ready_on(&[table(), ("s.safetensors", b"?".to_vec())]));
    assert!(!is_ready_on(&[table(), stray_recipe()]));
    assert!(!is_ready_on(&[table(), uses("s"), stray_table()]));
    assert!(!is_ready_on(&[table(), uses("t"), ("q.toml", recipe(&["absent"]))]));
    assert!(!is_ready_on(&[table(), uses("t, keyed = true")]));
}

#[test]
fn what_loaded_answers_and_what_did_not_gives_the_cause() {
    let short = bundle([("b", plain(1))]).split_last().unwrap().1.to_vec();
    let mut scene = Scene::new(&[
        ("a.npy", npy(plain(1))),
        ("m.safetensors", short),
        ("r.toml", recipe(&["b"])),
    ]);
    scene.scan();
    assert_eq!(scene.version("a").unwrap_err().reason(), Reason::Overloaded);
    scene.settles_on("a 1", &["m.safetensors: it is truncated"]);
    assert_not_loaded(scene.version("b"), "it is truncated");
    assert_not_loaded(scene.snapshot.recipe("r"), "it is truncated");
    assert_eq!(scene.version("c").unwrap_err().reason(), Reason::NotFound);
    assert!(!scene.keeper.is_ready());
    scene.put("m.safetensors", bundle([("b", plain(2))]));
    scene.settles_on("a 1, b 2", &[]);
    assert!(scene.keeper.is_ready());
}

#[test]
fn a_stray_table_does_not_take_the_memory_that_a_recipe_needs() {
    let files = [("a.npy", npy(plain(1))), ("z.npy", npy(plain(1))), ("r.toml", recipe(&["z"]))];
    let mut scene = Scene::with(&files, ["current"; 2], 40);
    scene.settles_on("z 1", &["a.npy: it needs 32 bytes"]);
    assert!(scene.keeper.is_ready());
}

#[test]
fn a_half_that_was_broken_or_missing_at_the_start_is_enough_to_mend() {
    let (whole, uses) = (|| npy(keys(4)), || ("r.toml", recipe(&["t, keyed = true"])));
    for first in [vec![("t.keys.npy", whole()[..70].to_vec())], vec![]] {
        let mut scene = Scene::new(&[vec![("t.npy", npy(rows(4))), uses()], first].concat());
        scene.wait(60.0);
        assert!(!scene.keeper.is_ready() && scene.snapshot.recipe("r").is_err());
        scene.put("t.keys.npy", whole());
        scene.settles_on("t 4", &[]);
        assert!(scene.keeper.is_ready());
    }
}

#[test]
fn a_start_during_a_copy_of_one_half_waits_for_it() {
    let files =
        [("t.npy", npy(rows(1))), ("t.keys.npy", npy(keys(2))), (".t.npy.Xq3Fz9", npy(rows(2)))];
    let mut scene = Scene::new(&files);
    scene.wait(10.0);
    assert!(!scene.keeper.is_ready());
    fs::rename(scene.path(".t.npy.Xq3Fz9"), scene.path("t.npy")).unwrap();
    scene.settles_on("t 2", &[]);
}

#[test]
fn a_start_between_the_halves_of_a_push_waits_for_the_second() {
    let old = [("t.npy", npy(rows(1))), ("t.keys.npy", npy(keys(1)))];
    let [mut pushed, mut left] = [(); 2].map(|()| Scene::new(&old));
    std::thread::sleep(Duration::from_millis(1100));
    for (scene, version) in [(&mut pushed, 2), (&mut left, 5)] {
        scene.put("t.keys.npy", npy(keys(version)));
        scene.wait(3.0);
        assert!(!scene.keeper.is_ready() && scene.versions().is_empty());
    }
    pushed.put("t.npy", npy(rows(2)));
    pushed.settles_on("t 2", &[]);
    left.wait(30.0);
    left.settles_on("t 1", &[]);
}

#[test]
fn rows_are_not_served_by_number_while_a_file_that_may_have_their_keys_is_broken_or_missing() {
    let [first, second] = ["m-00001-of-00002.safetensors", "m-00002-of-00002.safetensors"];
    for (own, other) in [(first, second), ("rows.safetensors", "keys.safetensors")] {
        let mut scene = Scene::new(&[(own, bundle([("t", rows(1))])), (other, b"?".to_vec())]);
        scene.settles_on("", &[&format!("{other}: it is truncated")]);
    }
    let mut scene = Scene::new(&[(first, bundle([("t", rows(1))]))]);
    scene.wait(5.0);
    scene.settles_on("", &["the folder has 1 of its 2 shards"]);
    scene.put(second, bundle([("t.keys", keys(1))]));
    scene.settles_on("t 1", &[]);
}

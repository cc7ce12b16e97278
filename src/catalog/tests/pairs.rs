//! Keys and rows are served as one version, or not at all.

use super::*;

const LONE_KEYS: &str = "t.keys.npy: it has changed, but t.npy, which has its rows, has not";
const SHARDS: [&str; 3] = [
    "m-00001-of-00003.safetensors",
    "m-00002-of-00003.safetensors",
    "m-00003-of-00003.safetensors",
];

fn paired() -> Scene {
    Scene::serving(&[("t.npy", npy(rows(1))), ("t.keys.npy", npy(keys(1)))])
}

impl Scene {
    fn put_keys(&self, version: i64) {
        self.put("t.keys.npy", npy(keys(version)));
    }

    fn put_rows(&self, version: i64) {
        self.put("t.npy", npy(rows(version)));
    }

    /// Through a hidden file that stays open meanwhile, as rsync does.
    fn copy_slowly(&mut self, file: &str, bytes: Vec<u8>, seconds: f64) {
        let hidden = self.path(&format!(".{file}.Xq3Fz9"));
        let open = fs::File::create(&hidden).unwrap();
        self.wait(seconds);
        drop(open);
        fs::write(&hidden, bytes).unwrap();
        fs::rename(hidden, self.path(file)).unwrap();
    }
}

#[test]
fn a_half_is_held_until_the_other_follows() {
    let mut scene = paired();
    scene.put_keys(2);
    scene.settles_on("t 1", &[LONE_KEYS]);
    scene.put_rows(2);
    scene.settles_on("t 2", &[]);
    scene.put_rows(6);
    scene.settles_on("t 2", &["t.npy: it has changed, but t.keys.npy"]);
    scene.touch("t.keys.npy");
    scene.settles_on("t 6", &[]);
}

#[test]
fn a_half_waits_for_as_long_as_the_other_is_being_copied() {
    let mut scene = paired();
    scene.put_keys(2);
    scene.copy_slowly("t.npy", npy(rows(2)), 100.0);
    assert!(scene.faults()[0].ends_with("is still being copied"), "{:?}", scene.faults());
    scene.settles_on("t 2", &[]);
}

#[test]
fn two_halves_do_not_pair_while_a_copy_of_either_is_under_way() {
    let mut scene = paired();
    scene.put_rows(2);
    scene.wait(2.0);
    scene.put_keys(3);
    scene.copy_slowly("t.npy", npy(rows(3)), 20.0);
    assert_eq!(scene.versions(), "t 1");
    scene.wait(5.0);
    scene.settles_on("t 3", &[]);
}

#[test]
fn a_half_that_was_held_for_long_does_not_pair_with_a_later_one() {
    let mut scene = paired();
    scene.put_keys(2);
    scene.wait(31.0);
    scene.settles_on("t 1", &["did not follow in time"]);
    scene.put_rows(3);
    scene.settles_on("t 1", &["t.npy: it has changed"]);
    scene.put_keys(3);
    scene.settles_on("t 3", &[]);
}

#[test]
fn the_first_half_of_a_push_does_not_pair_with_the_push_before() {
    for pause in [0.0, 2.0] {
        let mut scene = paired();
        scene.put_keys(2);
        scene.wait(pause);
        scene.put_rows(2);
        scene.put_keys(3);
        scene.wait(4.0);
        scene.put_rows(3);
        scene.settles_on("t 3", &[]);
    }
}

#[test]
fn a_whole_push_or_a_touch_of_both_ends_a_hold_in_either_order() {
    let mut scene = paired();
    scene.put_keys(2);
    scene.wait(2.0);
    scene.put_rows(3);
    scene.put_keys(3);
    scene.wait(5.0);
    scene.settles_on("t 3", &[]);
    scene.put_keys(7);
    scene.wait(2.0);
    ["t.npy", "t.keys.npy"].into_iter().for_each(|file| scene.touch(file));
    scene.settles_on("t 3", &[]);
}

#[test]
fn a_stray_touch_or_open_does_not_pair_with_the_next_push() {
    let open = |scene: &Scene, file: &str| {
        drop(fs::File::options().read(true).write(true).open(scene.path(file)).unwrap());
    };
    for stray in [Scene::touch, open] {
        let mut scene = paired();
        pass_a_clock_tick();
        scene.wait(1.0);
        stray(&scene, "t.npy");
        scene.wait(3.0);
        scene.put_keys(2);
        scene.settles_on("t 1", &[LONE_KEYS]);
        pass_a_clock_tick();
        scene.wait(1.0);
        open(&scene, "t.npy");
        scene.settles_on("t 1", &[LONE_KEYS]);
        scene.put_rows(2);
        scene.settles_on("t 2", &[]);
    }
}

#[test]
fn a_copy_that_keeps_its_times_is_a_write_and_not_a_touch() {
    let copy = |scene: &Scene, file: &str, tensor, seconds| {
        let mut file = fs::File::create(scene.path(file)).unwrap();
        std::io::Write::write_all(&mut file, &npy(tensor)).unwrap();
        let then = std::time::UNIX_EPOCH + Duration::from_secs(seconds);
        file.set_times(fs::FileTimes::new().set_modified(then).set_accessed(then)).unwrap();
    };
    let mut scene = paired();
    copy(&scene, "t.keys.npy", keys(2), 2);
    copy(&scene, "t.npy", rows(2), 2);
    copy(&scene, "t.keys.npy", keys(3), 3);
    scene.wait(3.0);
    scene.settles_on("t 1", &[LONE_KEYS]);
    copy(&scene, "t.npy", rows(3), 3);
    scene.settles_on("t 3", &[]);
}

#[test]
fn a_table_that_is_deleted_and_copied_anew_still_waits_for_its_keys() {
    let mut scene = paired();
    scene.put("README", vec![]);
    ["t.npy", "t.keys.npy"].into_iter().for_each(|file| scene.remove(file));
    scene.settles_on("", &[]);
    scene.put_rows(2);
    scene.wait(6.0);
    scene.settles_on("", &["has lost the keys that t.keys.npy had"]);
    scene.put_keys(2);
    scene.settles_on("t 2", &[]);
}

#[test]
fn a_swap_behind_one_half_is_a_change_to_that_half() {
    let mut scene = Scene::new(&[("t.npy", npy(rows(1)))]);
    let publish = |scene: &Scene, version: i64| {
        let folder = scene.root.path().join(format!("keys-{version}"));
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("k.npy"), npy(keys(version))).unwrap();
        relink(&scene.root.path().join("keys"), folder);
    };
    publish(&scene, 1);
    relink(&scene.path("t.keys.npy"), "../keys/k.npy");
    scene.settles_on("t 1", &[]);
    publish(&scene, 2);
    scene.settles_on("t 1", &[LONE_KEYS]);
    scene.put_rows(2);
    scene.settles_on("t 2", &[]);
}

#[test]
fn a_new_mode_or_link_is_no_change_to_a_half() {
    let mut scene = paired();
    scene.put_keys(2);
    fs::hard_link(scene.path("t.npy"), scene.root.path().join("backup")).unwrap();
    fs::set_permissions(scene.path("t.npy"), std::os::unix::fs::PermissionsExt::from_mode(0o444))
        .unwrap();
    scene.settles_on("t 1", &[LONE_KEYS]);
}

#[test]
fn a_table_never_loses_its_keys_unless_a_recipe_says_so() {
    let mut scene = paired();
    let away = scene.root.path().join("away");
    fs::rename(scene.path("t.keys.npy"), &away).unwrap();
    scene.settles_on("t 1", &["t.npy: table \"t\" has lost the keys that t.keys.npy had"]);
    fs::rename(&away, scene.path("t.keys.npy")).unwrap();
    scene.settles_on("t 1", &[]);
    scene.remove("t.npy");
    scene.settles_on("t 1", &["t.npy: it is missing, though t.keys.npy has its keys"]);

    let both = bundle([("t", rows(1)), ("t.keys", keys(1)), ("u", plain(1))]);
    let mut scene = Scene::serving(&[("m.safetensors", both)]);
    scene.put("m.safetensors", bundle([("t", plain(2)), ("u", plain(2))]));
    scene.settles_on("t 1, u 1", &["has lost the keys"]);
    scene.put("r.toml", recipe(&["t, keyed = false"]));
    scene.settles_on("t 2, u 2", &[]);
}

#[test]
fn keys_pair_by_name_across_the_folder() {
    let mut scene = Scene::serving(&[
        (SHARDS[0], bundle([("t", rows(1)), ("u", rows(1))])),
        (SHARDS[2], bundle([("t.keys", keys(1))])),
        ("u.keys.npy", npy(keys(1))),
    ]);
    assert_eq!(scene.versions(), "t 1, u 1");
    scene.put("u.keys.npy", npy(keys(2)));
    scene.put(SHARDS[0], bundle([("t", rows(2)), ("u", rows(2))]));
    scene.copy_slowly(SHARDS[1], bundle([("v", plain(2))]), 60.0);
    assert_eq!(scene.versions(), "t 1, u 1");
    scene.put(SHARDS[2], bundle([("t.keys", keys(2))]));
    scene.settles_on("t 2, u 2, v 2", &[]);
}

#[test]
fn new_rows_wait_for_keys_that_are_being_copied() {
    for (file, keys_file) in
        [("t.npy", "t.keys.npy"), (SHARDS[0], SHARDS[2]), ("a.safetensors", "b.safetensors")]
    {
        let encode =
            |name, tensor| if file == "t.npy" { npy(tensor) } else { bundle([(name, tensor)]) };
        let mut scene = Scene::serving(&[]);
        scene.put(file, encode("t", rows(1)));
        scene.copy_slowly(keys_file, encode("t.keys", keys(1)), 20.0);
        scene.settles_on("t 1", &[]);
    }
}

#[test]
fn keys_that_are_not_valid_keep_their_own_table_from_loading() {
    let float = Tensor { data: vec![0; 16].into(), ..integers(Dtype::Float32, &IDS) };
    for (bad, cause) in [
        (integers(Dtype::Uint64, &[0, 1, 2, 1]), "rows 1 and 3 have the same key"),
        (integers(Dtype::Int64, &[0, 1, 2]), "one integer for each row"),
        (float, "one integer for each row"),
    ] {
        let tensors = [("t", rows(1)), ("t.keys", bad), ("u", plain(1)), ("memory.keys", plain(1))];
        let mut scene = Scene::new(&[("m.safetensors", bundle(tensors))]);
        scene.settles_on("u 1", &[cause]);
        assert_not_loaded(scene.version("t"), cause);
        assert!(scene.keeper.findings.warnings[0].text.contains("\"memory.keys\" is left out"));
    }
}

#[test]
fn a_running_server_keeps_a_name_that_another_file_takes_too() {
    let mut scene = Scene::serving(&[("z.safetensors", bundle([("t", plain(1))]))]);
    scene.put("a.safetensors", bundle([("t", rows(2)), ("t.keys", keys(2))]));
    let clash = "a.safetensors: z.safetensors also has the name \"t\"";
    scene.settles_on("t 1", &[clash]);
    scene.put("z.safetensors", bundle([("t", plain(3))]));
    scene.settles_on("t 3", &[clash]);
    scene.remove("z.safetensors");
    scene.settles_on("t 2", &[]);
}

#[test]
fn keys_that_two_models_could_own_go_to_neither() {
    let [a, b] = [1, 2].map(|version| bundle([("t", rows(version))]));
    let keys = bundle([("t.keys", keys(2))]);
    let mut scene =
        Scene::new(&[("a.safetensors", a), ("b.safetensors", b), ("c.safetensors", keys)]);
    scene.settles_on("", &["also has the name", "nothing says which belong together"]);
    scene.remove("a.safetensors");
    scene.settles_on("t 2", &[]);
}

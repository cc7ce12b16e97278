//! The files behind a swapped link are served all together or not at all.

use super::*;

fn release(version: i64) -> Vec<(&'static str, Vec<u8>)> {
    vec![
        ("a.npy", npy(plain(version))),
        ("t.npy", npy(rows(version))),
        ("t.keys.npy", npy(keys(version))),
    ]
}

#[test]
fn a_swap_is_one_edit() {
    let mut scene = Scene::serving(&release(1));
    scene.release("2", &release(2));
    scene.wait(0.5);
    scene.scan();
    let edits: Vec<_> = scene.keeper.advance(scene.now).unwrap().collect();
    assert!(matches!(&edits[..], [Ok(edit)] if edit.tables.len() == 2));
}

#[test]
fn one_broken_file_holds_back_the_whole_swap() {
    let mut scene = Scene::serving(&release(1));
    scene.release("2", &[release(2), vec![("a.npy", b"\x93NUM".to_vec())]].concat());
    scene.settles_on("a 1, t 1", &["none of the files behind the swapped link"]);
    scene.put("a.npy", npy(plain(2)));
    scene.settles_on("a 2, t 2", &[]);
}

#[test]
fn a_swap_that_memory_cannot_hold_leaves_the_old_version() {
    let both = |version| [("a.npy", npy(plain(version))), ("b.npy", npy(plain(version)))];
    let mut scene = Scene::with(&both(1), ["current"; 2], 3 * 32);
    scene.settles_on("a 1, b 1", &[]);
    scene.release("2", &both(2));
    scene.settles_on("a 1, b 1", &["the files behind the swapped link need 64 bytes"]);
    relink(&scene.root.path().join("current"), "1");
    scene.settles_on("a 1, b 1", &[]);
    // Outside a swap, there is room for them one after the other.
    both(3).into_iter().for_each(|(file, bytes)| scene.put(file, bytes));
    scene.settles_on("a 3, b 3", &[]);
}

#[test]
fn a_half_that_is_linked_from_the_old_folder_pairs_behind_a_swap() {
    let mut scene = Scene::serving(&release(1));
    scene.release("2", &release(5)[..2]);
    fs::hard_link(scene.root.path().join("1/t.keys.npy"), scene.path("t.keys.npy")).unwrap();
    scene.settles_on("a 5, t 5", &[]);
}

#[test]
fn the_files_behind_kubernetes_data_link_go_together() {
    let mut scene = Scene::new(&[]);
    let project = |scene: &Scene, name: &str, files: Vec<(&str, Vec<u8>)>| {
        fs::create_dir(scene.path(name)).unwrap();
        files
            .iter()
            .for_each(|(file, bytes)| fs::write(scene.path(name).join(file), bytes).unwrap());
        relink(&scene.path("..data"), name);
    };
    project(&scene, "..1", release(1));
    release(1).iter().for_each(|(file, _)| relink(&scene.path(file), format!("..data/{file}")));
    scene.settles_on("a 1, t 1", &[]);
    project(&scene, "..2", [release(2), vec![("t.npy", vec![])]].concat());
    scene.settles_on("a 1, t 1", &["t.npy: it is truncated"]);
    project(&scene, "..3", release(3));
    scene.settles_on("a 3, t 3", &[]);
}

#[test]
fn tables_and_recipes_behind_one_link_go_together() {
    let files =
        |version, recipe| [("tables/t.npy", npy(plain(version))), ("recipes/r.toml", recipe)];
    let mut scene =
        Scene::with(&files(1, recipe(&["t"])), ["current/tables", "current/recipes"], 1 << 20);
    scene.settles_on("t 1", &[]);
    scene.release("2", &files(2, b"version = ".to_vec()));
    scene.settles_on("t 1", &["r.toml:1"]);
    scene.release("3", &files(3, vec![])[..1]);
    scene.settles_on("t 1", &["the recipes' folder: it cannot be listed"]);
    scene.release("4", &files(4, recipe(&["t", "t"])));
    scene.settles_on("t 4", &[]);
    assert_eq!(scene.snapshot.recipe("r").unwrap().recipe.tables().count(), 2);
}

//! A change that would break a working recipe is held until another makes it fit.

use super::*;

fn model() -> Scene {
    let tables = bundle([("a", plain(1)), ("b", plain(1))]);
    Scene::serving(&[
        ("m.safetensors", tables),
        ("c.npy", npy(plain(1))),
        ("r.toml", recipe(&["a", "b", "c"])),
    ])
}

fn tables_of(scene: &Scene) -> Vec<&str> {
    scene.snapshot.recipe("r").unwrap().recipe.tables().collect()
}

#[test]
fn a_recipe_is_compiled_when_it_loads() {
    assert!(model().snapshot.recipe("r").unwrap().compiled.is_some());
}

#[test]
fn a_recipe_with_a_mistyped_table_is_held_while_its_tables_go_on_changing() {
    let mut scene = model();
    scene.put("r.toml", recipe(&["a", "bee", "c"]));
    scene.put("c.npy", npy(plain(2)));
    scene.settles_on("a 1, b 1, c 2", &["r.toml:4: there is no table \"bee\""]);
    assert_eq!(tables_of(&scene), ["a", "b", "c"]);
}

#[test]
fn a_file_that_lacks_a_table_in_use_is_held_until_the_recipe_follows() {
    let mut scene = model();
    scene.put("m.safetensors", bundle([("a", plain(2)), ("bee", plain(2))]));
    let fault =
        "m.safetensors: this version would break recipe \"r\", line 4: there is no table \"b\"";
    scene.settles_on("a 1, b 1, c 1", &[fault]);
    assert_not_loaded(scene.version("bee"), fault);
    // A third change that is wrong does not hold back the two that fit.
    scene.remove("c.npy");
    scene.put("r.toml", recipe(&["a", "bee", "c"]));
    scene.settles_on("a 2, bee 2, c 1", &["c.npy: removing it would break recipe \"r\""]);
    assert_eq!(tables_of(&scene), ["a", "bee", "c"]);
    scene.remove("r.toml");
    scene.settles_on("a 2, bee 2", &[]);
}

#[test]
fn a_table_that_no_longer_suits_a_step_is_held() {
    let mut scene = model();
    let scalar = crate::selftest::generate::Generator::new(1).plain(Dtype::Int64, &[]);
    scene.put("c.npy", npy(scalar));
    scene.settles_on("a 1, b 1, c 1", &["input 0 has rank 0"]);
}

#[test]
fn a_recipe_runs_only_on_a_table_that_is_as_it_declares() {
    let mut scene = model();
    for (declared, cause) in [
        ("keyed = true", "it has no keys, but the recipe declares keyed = true"),
        ("dtype = 'float16'", "it is int64, but the recipe declares float16"),
        ("shape = ['rows', 1]", "it has shape [4], but the recipe declares [rows, 1]"),
    ] {
        scene.put("new.toml", recipe(&[&format!("c, {declared}")]));
        scene.settles_on("a 1, b 1, c 1", &[cause]);
        assert_not_loaded(scene.snapshot.recipe("new"), cause);
    }
    scene.put("new.toml", recipe(&["c, keyed = false, dtype = 'int64', shape = ['rows']"]));
    scene.settles_on("a 1, b 1, c 1", &[]);
    assert_eq!(scene.snapshot.recipe("new").unwrap().sizes, [Some(4)]);
    scene.put("c.npy", npy(integers(Dtype::Int32, &IDS)));
    scene.settles_on("a 1, b 1, c 1", &["would break recipe \"new\""]);
}

#[test]
fn a_recipe_that_failed_to_load_gives_its_callers_the_cause_and_leaves_the_server_ready() {
    let mut scene = model();
    scene.put("bad.toml", b"version = 9".to_vec());
    scene.put("lacking.toml", recipe(&["d"]));
    scene.settles_on("a 1, b 1, c 1", &["it is version 9", "there is no table \"d\""]);
    assert_not_loaded(scene.snapshot.recipe("bad"), "bad.toml:1: it is version 9");
    assert_not_loaded(scene.snapshot.recipe("lacking"), "there is no table \"d\"");
    assert_eq!(scene.snapshot.recipe("other").err().unwrap().reason(), Reason::NotFound);
    assert!(scene.keeper.is_ready());
}

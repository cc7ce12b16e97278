//! Generates the server from the product's schema twice: with `Vec<u8>` fields, and with `Bytes`.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../../proto");
    let descriptors = protox::compile(["tensorsplice/v1/tensorsplice.proto"], ["../../../proto"])?;
    // The default stubs answer UNIMPLEMENTED to the methods that no benchmark calls.
    let stock = tonic_prost_build::configure().build_client(false).generate_default_stubs(true);
    for (name, generator) in [("stock", stock.clone()), ("tuned", stock.bytes("."))] {
        let folder = Path::new(&env::var("OUT_DIR")?).join(name);
        fs::create_dir_all(&folder)?;
        generator.out_dir(folder).compile_fds(descriptors.clone())?;
    }
    Ok(())
}

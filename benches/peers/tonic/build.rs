//! Generates the server from the product's schema, with the generator's default field types.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../../proto");
    let descriptors = protox::compile(["tensorsplice/v1/tensorsplice.proto"], ["../../../proto"])?;
    // The default stubs answer UNIMPLEMENTED to the methods that no benchmark calls.
    tonic_prost_build::configure()
        .build_client(false)
        .generate_default_stubs(true)
        .compile_fds(descriptors)?;
    Ok(())
}

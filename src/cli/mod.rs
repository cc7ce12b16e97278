//! The command line.

mod flags;
mod serve;
mod tools;

use std::process::ExitCode;

use clap::Parser;

/// Concatenates, splits and gathers tensors over gRPC, on the CPU or on NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "tensorsplice", version)]
enum Command {
    /// Serve gRPC and Prometheus metrics until SIGTERM or SIGINT.
    Serve(serve::Serve),
    /// Time the server's own primitives beside a plain copy, with no network.
    Bench(tools::Bench),
    /// Check a device against a naive reference, on seeded random requests of every op.
    Selftest(tools::Selftest),
}

pub fn run() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Selftest(command) => command.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

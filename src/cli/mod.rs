//! The command line.

mod check;
mod flags;
mod serve;
mod tools;

use std::process::ExitCode;

use clap::{Parser, error::ErrorKind};

/// Concatenates, splits and gathers tensors over gRPC, on the CPU or on NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "tensorsplice", version)]
enum Command {
    /// Serve gRPC and Prometheus metrics until SIGTERM or SIGINT.
    Serve(Box<serve::Serve>),
    /// Validate folders of tables and recipes, and point to each mistake.
    Check(check::Check),
    /// Time the server's own primitives beside a plain copy, with no network.
    Bench(tools::Bench),
    /// Check a device against a naive reference, on seeded random requests of every op.
    Selftest(tools::Selftest),
}

pub fn run() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(error) => return explain(&error),
    };
    let outcome = match command {
        Command::Serve(command) => command.run(),
        Command::Check(command) => command.run(),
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

/// Prints the help that was asked for, or a mistake in the flags as one line.
fn explain(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.render().to_string();
    let is_about_the_mistake =
        |part: &&str| !part.starts_with("Usage:") && !part.starts_with("For more");
    let on_one_line = |part: &str| part.split_whitespace().collect::<Vec<_>>().join(" ");
    let parts: Vec<String> =
        text.split("\n\n").filter(is_about_the_mistake).map(on_one_line).collect();
    eprintln!("{}", parts.join("; "));
    ExitCode::from(2)
}

//! The `tensorsplice` binary.

/// The system allocator returns large blocks at once, and so faults their pages in on every call.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tensorsplice::run()
}

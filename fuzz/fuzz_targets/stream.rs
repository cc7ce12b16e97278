//! The stream's state machine.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorsplice::fuzz::stream(data));

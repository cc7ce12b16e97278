//! Decoding, through to a checked plan and its bytes.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorsplice::fuzz::request(data));

//! The pre-scan, against what the decoder really allocates.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    tensorsplice::fuzz::prescan(data, |decode| allocation_counter::measure(decode).bytes_max);
});

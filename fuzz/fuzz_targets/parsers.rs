//! `cargo +nightly fuzz run parsers`: the wire, replication and pgoutput parsers.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| walpost::protocol::parse_everything(input));

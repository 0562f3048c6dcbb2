//! Scripts of every operation on all three limiters, with extreme quotas, costs and times.
//!
//! Oracle: the exact model of the property tests judges every figure of every decision, and each
//! reported wait is waited out.

#![no_main]

#[path = "../../tests/core/any.rs"]
#[allow(unused_imports)]
mod any;
#[path = "../../tests/core/model.rs"]
mod model;
#[path = "../../tests/core/script/mod.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| script::run(bytes, &mut script::Tally::default()));

//! One quota across many processes.

//! Pacing bytes and streams.

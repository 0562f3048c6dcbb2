//! Shared limits, on real servers that the tests start on loopback. They need `redis-server` 7 or
//! later on the path, or `DRIPGATE_SERVER` set to a Redis or Valkey binary, and `openssl`.

mod relay;
mod server;
mod support;
mod twin;

mod cluster;
mod combined;
mod format;
mod leases;
mod outages;
mod processes;
mod properties;
mod refusals;
mod reports;
mod startup;
mod timelines;

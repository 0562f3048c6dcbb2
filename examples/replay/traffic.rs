//! A whole log as requests in time order. Each takes 16 bytes, and 8 more while they are sorted.

use std::io::{self, Read, Write};

use ahash::AHashMap;

use crate::entry::{self, Client};
use crate::lines;

/// Unreadable lines that are reported one by one. The rest are counted.
const REPORTED: u64 = 100;

#[derive(Clone, Copy)]
pub struct Request {
    /// Since 1970.
    pub nanos: u64,
    /// An index into [`Traffic::clients`].
    pub client: usize,
}

pub struct Traffic {
    /// Those at the same time keep the order of the log.
    pub requests: Vec<Request>,
    pub clients: Vec<Client>,
}

impl Traffic {
    /// Reads to the end. A warning that cannot be written is no reason to stop.
    pub fn read(log: impl Read, ipv6_prefix: u8, mut warnings: impl Write) -> io::Result<Self> {
        let (mut requests, mut clients) = (Vec::new(), Vec::new());
        let mut indexes = AHashMap::new();
        let mut unreadable = 0;
        lines::for_each(log, |number, line| match entry::parse(line, ipv6_prefix) {
            Ok((client, nanos)) => {
                let client = *indexes.entry(client).or_insert_with_key(|client| {
                    clients.push(client.clone());
                    clients.len() - 1
                });
                requests.push(Request { nanos, client });
            }
            Err(_) if String::from_utf8_lossy(line).trim().is_empty() => {}
            Err(cause) => {
                unreadable += 1;
                if unreadable <= REPORTED {
                    let _ = writeln!(warnings, "line {number}: {cause}");
                }
            }
        })?;
        let _ = match unreadable {
            0 => Ok(()),
            1 => writeln!(warnings, "skipped 1 unreadable line"),
            2..=REPORTED => writeln!(warnings, "skipped {unreadable} unreadable lines"),
            _ => writeln!(
                warnings,
                "skipped {unreadable} unreadable lines; the first {REPORTED} are above"
            ),
        };
        requests.sort_by_key(|request| request.nanos);
        Ok(Self { requests, clients })
    }
}

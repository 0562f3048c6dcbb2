//! The client and the time in one line of Common or Combined Log Format.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use jiff::Timestamp;

pub const EXAMPLE: &str = r#"192.0.2.1 - - [14/Mar/2025:09:26:53 +0000] "GET / HTTP/1.1" 200 512"#;

/// The year 2100, in nanoseconds since 1970. A later time is a broken one.
const LATEST: u64 = 4_102_444_800_000_000_000;

/// Who sent a request, with one value for all the ways to spell it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Client {
    Address(IpAddr),
    Network(Ipv6Addr, u8),
    Host(Box<str>),
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Network(start, bits) => write!(f, "{start}/{bits}"),
            Self::Host(name) => name.fmt(f),
        }
    }
}

/// The client and the nanoseconds since 1970, or what is wrong with the line.
pub fn parse(line: &[u8], ipv6_prefix: u8) -> Result<(Client, u64), String> {
    // The client chooses its user name, which may hold a time in brackets, but no bare quote.
    let is_time_end = |&at: &usize| line[at] == b']' && opens_quote(&line[at + 1..]);
    let end = (0..line.len()).find(is_time_end).ok_or(r#"no [time] followed by a "request""#)?;
    let mut head = String::from_utf8_lossy(&line[..end]);
    if !head.is_ascii() {
        // Lines copied from a web page.
        head = head.replace('\u{a0}', " ").into();
    }
    let (who, time) = head.rsplit_once('[').ok_or("no [ before the time")?;

    // Logs that were joined keep their byte order marks, and one cut by rotation starts with zeros.
    let mut fields = who.trim_start_matches(['\u{feff}', '\0']).split_whitespace();
    let (name, identity) = (fields.next().unwrap_or_default(), fields.next());
    // With a virtual host or a syslog header in front, everybody would count as one client.
    if identity.is_some_and(|identity| {
        identity != "-" && (fields.count() > 1 || address(identity).is_some())
    }) {
        return Err(format!("expected `CLIENT - USER` before the time, not {:?}", start(who)));
    }
    let client = client(name, ipv6_prefix)
        .ok_or_else(|| format!("the client {:?} is no address or host name", start(name)))?;
    let nanos = nanos(time.trim()).ok_or_else(|| {
        let time = start(time);
        format!("the time {time:?} is not like 14/Mar/2025:09:26:53 +0000, from 1970 to 2099")
    })?;
    Ok((client, nanos))
}

fn opens_quote(text: &[u8]) -> bool {
    let text = text.trim_ascii_start();
    text.starts_with(b"\"") || text.starts_with("\u{a0}\"".as_bytes())
}

fn nanos(time: &str) -> Option<u64> {
    let time = Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", time).ok()?;
    time.as_nanosecond().try_into().ok().filter(|&nanos| nanos < LATEST)
}

/// An address, without the port, brackets or zone that it may have.
fn address(text: &str) -> Option<IpAddr> {
    let bare = text.trim_matches(['[', ']']).split('%').next()?;
    let address = bare.parse().or_else(|_| text.parse().map(|peer: SocketAddr| peer.ip()));
    address.ok().map(|address: IpAddr| address.to_canonical())
}

fn client(name: &str, ipv6_prefix: u8) -> Option<Client> {
    Some(match address(name) {
        Some(IpAddr::V6(address)) if ipv6_prefix < 128 => {
            let mask = u128::MAX << (128 - ipv6_prefix);
            Client::Network((address.to_bits() & mask).into(), ipv6_prefix)
        }
        Some(address) => Client::Address(address),
        // nginx's name for a peer on a Unix socket.
        None if name == "unix:" => Client::Host(name.into()),
        None => {
            let is_host = name.len() <= 254
                && name.contains(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
            Client::Host(is_host.then(|| name.trim_end_matches('.').to_ascii_lowercase())?.into())
        }
    })
}

/// Enough of `text` to recognise it by.
fn start(text: &str) -> String {
    text.trim().chars().take(60).collect()
}

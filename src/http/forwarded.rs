//! The syntax of forwarding headers.
//!
//! Everything is read from the right. The left of a line is the client's own text, and an open
//! quote there must not change the meaning of what the proxies appended.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The addresses in one header line, nearest first, with `None` for an invalid entry. An empty
/// element is no entry at all (RFC 9110, section 5.6.1.2).
pub(super) fn hops(line: &[u8], is_rfc7239: bool) -> impl Iterator<Item = Option<IpAddr>> {
    pieces(line, b',').map(move |element| {
        let node = if is_rfc7239 { for_parameter(element?)? } else { element? };
        address(str::from_utf8(node).ok()?).map(|address| address.to_canonical())
    })
}

/// The trimmed, non-empty pieces between separators, last first. A quoted string is never split,
/// and one that has no start gives `None`.
fn pieces(text: &[u8], separator: u8) -> impl Iterator<Item = Option<&[u8]>> {
    let mut rest = text;
    let all = std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let (text, mut quoted) = (std::mem::take(&mut rest), false);
        for (at, &byte) in text.iter().enumerate().rev() {
            if byte == separator && !quoted {
                rest = &text[..at];
                return Some(Some(text[at + 1..].trim_ascii()));
            }
            if byte == b'"' {
                let backslashes = text[..at].iter().rev().take_while(|&&byte| byte == b'\\');
                quoted ^= backslashes.count() % 2 == 0;
            }
        }
        Some((!quoted).then(|| text.trim_ascii()))
    });
    all.filter(|piece| piece.is_none_or(|piece| !piece.is_empty()))
}

/// The value of an element's one `for` parameter, without its quotes.
fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    let mut found = None;
    for pair in pieces(element, b';') {
        let mut halves = pair?.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
        let (name, value) = (halves.next()?, halves.next()?);
        if name.eq_ignore_ascii_case(b"for") && found.replace(value).is_some() {
            return None;
        }
    }
    found.map(|value| match value {
        [b'"', inside @ .., b'"'] => inside,
        bare => bare,
    })
}

/// An address, which may have brackets, a zone and a port.
fn address(node: &str) -> Option<IpAddr> {
    if let Some(bracketed) = node.strip_prefix('[') {
        let (host, rest) = bracketed.split_once(']')?;
        return ipv6(host)
            .filter(|_| rest.is_empty() || rest.strip_prefix(':').is_some_and(is_port));
    }
    let host =
        node.split_once(':').filter(|(_, port)| is_port(port)).map_or(node, |(host, _)| host);
    host.parse::<Ipv4Addr>().ok().map(IpAddr::V4).or_else(|| ipv6(node))
}

fn ipv6(host: &str) -> Option<IpAddr> {
    let bare =
        host.split_once('%').filter(|(_, zone)| is_name(zone)).map_or(host, |(bare, _)| bare);
    bare.parse::<Ipv6Addr>().ok().map(IpAddr::V6)
}

/// A number, or RFC 7239's obfuscated `_name`.
fn is_port(port: &str) -> bool {
    port.strip_prefix('_').map_or_else(|| is_name(port) && port.parse::<u16>().is_ok(), is_name)
}

fn is_name(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

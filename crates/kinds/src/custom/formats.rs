//! The values of `format` that mean something. As in Kubernetes, any other is a remark.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use jiff::Timestamp;
use jiff::civil::Date;
use muster_objects::names;
use serde_json::Value;

pub fn holds(format: &str, value: &Value) -> bool {
    let Some(text) = value.as_str() else {
        return format != "int32" || value.as_i64().is_none_or(|number| i32::try_from(number).is_ok());
    };
    match format {
        "bsonobjectid" => is_hex(text, 24),
        "byte" => is_base64(text),
        "cidr" => is_cidr(text),
        "date" => text.len() == 10 && text.parse::<Date>().is_ok(),
        "date-time" | "datetime" => is_date_time(text),
        "duration" => is_duration(text),
        "email" => text.rsplit_once('@').is_some_and(|(user, host)| !user.is_empty() && !host.is_empty()),
        "hexcolor" => [3, 6].into_iter().any(|digits| is_hex(text.strip_prefix('#').unwrap_or(text), digits)),
        "hostname" => text.len() <= 255 && text.split('.').all(is_host_label),
        "ipv4" => text.parse::<Ipv4Addr>().is_ok(),
        "ipv6" => text.parse::<Ipv6Addr>().is_ok(),
        "k8s-long-name" => names::check_dns_subdomain(text).is_ok(),
        "k8s-short-name" => names::check_dns_label(text).is_ok(),
        "mac" => is_mac(text),
        "uri" => is_uri(text),
        "uuid" | "uuid3" | "uuid4" | "uuid5" => {
            let digits = text.replace('-', "");
            let version = format.trim_start_matches("uuid");
            is_hex(&digits, 32) && digits.get(12..).is_some_and(|rest| rest.starts_with(version))
        }
        _ => true,
    }
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_base64(text: &str) -> bool {
    let digits = text.trim_end_matches('=');
    let is_digit = |byte: u8| byte.is_ascii_alphanumeric() || b"+/".contains(&byte);
    text.len().is_multiple_of(4) && text.len() - digits.len() <= 2 && digits.bytes().all(is_digit)
}

fn is_cidr(text: &str) -> bool {
    let parsed =
        text.split_once('/').and_then(|(ip, bits)| Some((ip.parse::<IpAddr>().ok()?, bits.parse::<u8>().ok()?)));
    parsed.is_some_and(|(ip, bits)| bits <= if ip.is_ipv4() { 32 } else { 128 })
}

fn is_date_time(text: &str) -> bool {
    matches!(text.as_bytes().get(10), Some(b'T' | b't')) && text.parse::<Timestamp>().is_ok()
}

/// Go's `1h30m`, and the longer units of `3 days`.
fn is_duration(text: &str) -> bool {
    const SHORT: [&str; 11] = ["ns", "us", "µs", "ms", "s", "m", "h", "hr", "d", "w", "wk"];
    const LONG: [&str; 8] = ["nano", "micro", "milli", "sec", "min", "hour", "day", "week"];
    let is_numeric = |character: char| character.is_ascii_digit() || character == '.';
    let text = text.trim_start_matches(['+', '-']);
    let mut units = text.split(is_numeric).map(str::trim).filter(|unit| !unit.is_empty());
    let is_unit = |unit: &str| SHORT.contains(&unit) || LONG.iter().any(|start| unit.starts_with(start));
    text == "0" || (text.starts_with(is_numeric) && !text.ends_with(is_numeric) && units.all(is_unit))
}

fn is_host_label(label: &str) -> bool {
    let is_plain = label.chars().all(|character| character.is_alphanumeric() || character == '-');
    is_plain && (1..=63).contains(&label.len()) && !label.starts_with('-') && !label.ends_with('-')
}

fn is_mac(text: &str) -> bool {
    [(':', 2), ('-', 2), ('.', 4)].into_iter().any(|(separator, digits)| {
        let groups = || text.split(separator);
        groups().all(|group| is_hex(group, digits)) && [12, 16, 40].contains(&(groups().count() * digits))
    })
}

/// With a scheme, or else an absolute path.
fn is_uri(text: &str) -> bool {
    let is_scheme = |scheme: &str| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
    };
    let is_absolute = text.starts_with('/') || text.split_once(':').is_some_and(|(scheme, _)| is_scheme(scheme));
    is_absolute && !text.contains(char::is_control)
}

//! Lets a Jaeger older than 1.35, such as conda-forge's, take OTLP over HTTP. It runs in the local Jaeger image only.

mod spans;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

const OTLP_PORT: u16 = 4318;
const ZIPKIN_PORT: u16 = 9411;
/// Requests are served in turn, so a silent peer delays the others for this long.
const PATIENCE: Duration = Duration::from_secs(2);
/// A full batch of spans takes under a megabyte.
const MAX_REQUEST_BYTES: u64 = 16 << 20;

/// Runs Jaeger, and ends with it.
pub fn run() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, OTLP_PORT)).context("cannot listen for OTLP")?;
    std::thread::spawn(move || {
        for error in listener.incoming().filter_map(|stream| answer(stream).err()) {
            eprintln!("cannot relay spans: {error:#}");
        }
    });
    let jaeger = Command::new("jaeger-all-in-one").arg(format!("--collector.zipkin.host-port=:{ZIPKIN_PORT}")).status();
    bail!("Jaeger ended with {}", jaeger.context("cannot start Jaeger")?)
}

fn answer(stream: io::Result<TcpStream>) -> Result<()> {
    let mut stream = with_deadlines(stream?)?;
    let relayed = read_traces(&stream).and_then(|body| send(&spans::to_zipkin(&body)?.to_string()));
    let status = if relayed.is_ok() { "200 OK" } else { "400 Bad Request" };
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")?;
    relayed
}

fn with_deadlines(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(stream)
}

/// The body of an export request.
fn read_traces(stream: impl Read) -> Result<Vec<u8>> {
    let mut request = BufReader::new(stream.take(MAX_REQUEST_BYTES));
    let head = request.by_ref().lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = head.collect::<io::Result<Vec<_>>>()?;
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length:")?.trim().parse().ok());
    let (length, mut body): (u64, _) = (length.context("the request has no Content-Length")?, Vec::new());
    request.take(length).read_to_end(&mut body)?;
    ensure!(body.len() as u64 == length, "the request is cut short, or too large");
    ensure!(head.first().is_some_and(|line| line.starts_with("POST /v1/traces ")), "Jaeger takes only /v1/traces");
    Ok(body)
}

fn send(spans: &str) -> Result<()> {
    let mut jaeger = with_deadlines(TcpStream::connect((Ipv4Addr::LOCALHOST, ZIPKIN_PORT))?)?;
    let head = "POST /api/v2/spans HTTP/1.0\r\nContent-Type: application/json";
    jaeger.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{spans}", spans.len()).as_bytes())?;
    let reply = io::read_to_string(jaeger)?;
    ensure!(reply.split(' ').nth(1) == Some("202"), "Jaeger answered {reply:?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_export_of_traces_is_taken() {
        let read = |path: &str, length: u64| {
            read_traces(format!("POST {path} HTTP/1.1\r\nContent-length: {length}\r\n\r\nbody").as_bytes())
        };
        assert_eq!(read("/v1/traces", 4).unwrap(), b"body");
        assert!(read("/v1/traces", u64::MAX).is_err() && read("/v1/metrics", 4).is_err());
    }
}

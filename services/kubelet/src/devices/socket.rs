//! The folder of sockets, and `kubelet.sock` in it.
//!
//! Most plugins send the socket's path as HTTP/2's `:authority`, which the HTTP library refuses. The service has one
//! method, so every request's headers are replaced by those of that method before the library sees them.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::{Stream, stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use crate::support::names_in;

pub const KUBELET_SOCKET: &str = "kubelet.sock";
const MAX_CONNECTIONS: usize = 64;
const BUFFER_BYTES: usize = 16 << 10;
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

const PREFACE_BYTES: u64 = 24;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const REGISTER: [(&str, &str); 6] = [
    (":method", "POST"),
    (":scheme", "http"),
    (":authority", "localhost"),
    (":path", "/v1beta1.Registration/Register"),
    ("content-type", "application/grpc"),
    ("te", "trailers"),
];

/// It is held open, since a socket's path may be only 107 bytes long and that of the descriptor is short.
pub struct Folder(File);

impl Folder {
    /// Removes every socket in it, which is how plugins learn to register again.
    pub fn open(path: &Path) -> Result<(Self, UnixListener)> {
        fs::DirBuilder::new().recursive(true).mode(0o750).create(path)?;
        let folder = Self(File::open(path)?);
        let own = folder.socket(KUBELET_SOCKET);
        ensure!(std::os::unix::net::UnixStream::connect(&own).is_err(), "another kubelet listens there");
        for socket in names_in(path)?.iter().map(|name| path.join(name)) {
            if fs::symlink_metadata(&socket).is_ok_and(|found| found.file_type().is_socket()) {
                crate::support::if_present(fs::remove_file(socket))?;
            }
        }
        let listener = UnixListener::bind(&own)?;
        fs::set_permissions(&own, fs::Permissions::from_mode(0o600))?;
        Ok((folder, listener))
    }

    pub fn socket(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}

pub fn connections(listener: UnixListener) -> impl Stream<Item = io::Result<DuplexStream>> {
    stream::unfold((listener, Arc::new(Semaphore::new(MAX_CONNECTIONS))), |(listener, room)| async {
        let place = room.clone().acquire_owned().await.ok()?;
        let plugin = loop {
            match listener.accept().await {
                Ok((plugin, _)) => break plugin,
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        };
        let (ours, servers) = tokio::io::duplex(BUFFER_BYTES);
        tokio::spawn(async move {
            relay(plugin, ours).await;
            drop(place);
        });
        Some((Ok(servers), (listener, room)))
    })
}

async fn relay(mut plugin: UnixStream, server: DuplexStream) {
    let ((mut requests, mut to_plugin), (mut answers, mut to_server)) = (plugin.split(), tokio::io::split(server));
    tokio::select! {
        _ = replace_headers(&mut requests, &mut to_server) => {}
        _ = tokio::io::copy(&mut answers, &mut to_plugin) => {}
    }
}

/// Ends with an error when the input does.
async fn replace_headers(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    // HPACK's literals without indexing, so that the server's table of headers stays empty.
    let literal = |(name, value): (&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    let block = REGISTER.map(literal).concat();
    tokio::io::copy(&mut from.take(PREFACE_BYTES), to).await?;
    loop {
        let mut head = [0; 9];
        from.read_exact(&mut head).await?;
        let [high, middle, low, kind, flags, stream @ ..] = head;
        let mut payload = from.take(u32::from_be_bytes([0, high, middle, low]).into());
        if kind == HEADERS {
            let head = [0, 0, block.len() as u8, HEADERS, flags & END_STREAM | END_HEADERS];
            to.write_all(&[&head[..], &stream, &block].concat()).await?;
        }
        if matches!(kind, HEADERS | CONTINUATION) {
            tokio::io::copy(&mut payload, &mut tokio::io::sink()).await?;
        } else {
            to.write_all(&head).await?;
            tokio::io::copy(&mut payload, to).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_headers_of_a_request_change() {
        let frame =
            |kind, flags, payload: &[u8]| [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, 1], payload].concat();
        let (preface, data) = (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), frame(0, END_STREAM, b"message"));
        let sent = [
            preface.clone(),
            frame(HEADERS, 0, b"/var/lib/"),
            frame(CONTINUATION, END_HEADERS, b"kubelet"),
            data.clone(),
        ];
        let mut passed = Vec::new();
        replace_headers(&mut &sent.concat()[..], &mut passed).await.unwrap_err();
        let headers = passed.strip_prefix(&preface[..]).unwrap().strip_suffix(&data[..]).unwrap();
        assert_eq!(headers, frame(HEADERS, END_HEADERS, &headers[9..]));
        let text = String::from_utf8_lossy(headers);
        assert!(text.contains("localhost") && !text.contains("kubelet"), "{text}");
    }
}

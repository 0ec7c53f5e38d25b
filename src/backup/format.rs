//! The backup file: a JSON document a line. A header comes first, then the objects, then a checksum of all that.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use muster_proto::v1::{BackupObject, BackupSummary};
use ring::digest::{self, SHA256};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};

/// The layout of the file, which is apart from the stored format of its objects.
const LAYOUT: u32 = 1;
/// Above the largest object that a store takes.
const MAX_LINE_BYTES: u64 = 2 * 1024 * 1024;
/// With one more line, a part stays below the 3 MiB of a request.
const PART_BYTES: usize = 512 * 1024;
const CUT_SHORT: &str = "it is cut short";

/// What the first line holds in every layout.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mark {
    muster_backup: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    muster_backup: u32,
    format: u32,
    version: u64,
    objects: u64,
}

#[derive(Serialize, Deserialize)]
struct Line<'a> {
    key: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

fn trailer(checksum: &digest::Context) -> String {
    let hex = checksum.clone().finish().as_ref().iter().fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    });
    format!("{{\"sha256\":\"{hex}\"}}\n")
}

pub struct Writer<W> {
    output: BufWriter<W>,
    checksum: digest::Context,
    missing: u64,
}

impl<W: AsyncWrite + Unpin> Writer<W> {
    pub async fn start(output: W, BackupSummary { format, version, objects }: BackupSummary) -> Result<Self> {
        let output = BufWriter::with_capacity(PART_BYTES, output);
        let mut writer = Self { output, checksum: digest::Context::new(&SHA256), missing: objects };
        writer.line(&Header { muster_backup: LAYOUT, format, version, objects }).await?;
        Ok(writer)
    }

    pub async fn add(&mut self, BackupObject { key, json }: BackupObject) -> Result<()> {
        self.missing = self.missing.checked_sub(1).context("the store sent more objects than it announced")?;
        let object = serde_json::from_slice(&json).ok().filter(|_| !json.contains(&b'\n'));
        let object = object.with_context(|| format!("the object {key:?} is not JSON on one line"))?;
        self.line(&Line { key, object }).await
    }

    /// Until this has succeeded, a reader finds the output cut short.
    pub async fn finish(mut self) -> Result<()> {
        ensure!(self.missing == 0, "the store sent fewer objects than it announced");
        self.output.write_all(trailer(&self.checksum).as_bytes()).await?;
        Ok(self.output.flush().await?)
    }

    async fn line(&mut self, content: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(content)?;
        line.push(b'\n');
        ensure!(line.len() as u64 <= MAX_LINE_BYTES, "an object is too large to be restored");
        self.checksum.update(&line);
        Ok(self.output.write_all(&line).await?)
    }
}

pub struct Reader<R> {
    input: BufReader<R>,
    checksum: digest::Context,
    line: Vec<u8>,
    summary: BackupSummary,
    objects_read: u64,
    is_verified: bool,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub async fn start(input: R) -> Result<Self> {
        let mut reader = Self {
            input: BufReader::with_capacity(PART_BYTES, input),
            checksum: digest::Context::new(&SHA256),
            line: Vec::new(),
            summary: BackupSummary::default(),
            objects_read: 0,
            is_verified: false,
        };
        reader.read_line().await?;
        ensure!(!reader.line.is_empty(), "it is empty");
        let Mark { muster_backup } = serde_json::from_slice(&reader.line).ok().context("it is not a Muster backup")?;
        ensure!(muster_backup == LAYOUT, "it has format {muster_backup}, and this release reads format {LAYOUT}");
        let Header { format, version, objects, .. } =
            serde_json::from_slice(&reader.line).context("its first line is damaged")?;
        reader.summary = BackupSummary { format, version, objects };
        Ok(reader)
    }

    pub fn summary(&self) -> BackupSummary {
        self.summary
    }

    /// The next objects, or `None` at the end. The last part comes only once the whole file has proved sound, so
    /// whoever has every object has the right ones. There is always a first part.
    pub async fn part(&mut self) -> Result<Option<Vec<BackupObject>>> {
        if self.is_verified {
            return Ok(None);
        }
        let (mut objects, mut bytes) = (Vec::new(), 0);
        while self.objects_read < self.summary.objects {
            if bytes >= PART_BYTES {
                return Ok(Some(objects));
            }
            objects.push(self.object().await?);
            bytes += self.line.len();
        }
        let expected = trailer(&self.checksum);
        self.read_whole_line().await?;
        ensure!(self.line == expected.as_bytes(), "it is damaged: its checksum does not match");
        ensure!(self.input.fill_buf().await?.is_empty(), "it is damaged: something follows its last line");
        self.is_verified = true;
        Ok(Some(objects))
    }

    /// Reads to the end.
    pub async fn verify(mut self) -> Result<BackupSummary> {
        while self.part().await?.is_some() {}
        Ok(self.summary)
    }

    async fn object(&mut self) -> Result<BackupObject> {
        self.read_whole_line().await?;
        self.objects_read += 1;
        let line = serde_json::from_slice(&self.line).ok();
        let Line { key, object } = line.with_context(|| format!("it is damaged at line {}", self.objects_read + 1))?;
        Ok(BackupObject { key, json: object.get().to_owned().into() })
    }

    async fn read_whole_line(&mut self) -> Result<()> {
        self.read_line().await?;
        ensure!(self.line.ends_with(b"\n") || self.line.len() as u64 == MAX_LINE_BYTES, CUT_SHORT);
        Ok(())
    }

    async fn read_line(&mut self) -> Result<()> {
        self.line.clear();
        (&mut self.input).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line).await?;
        self.checksum.update(&self.line);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn objects(count: usize, bytes: usize) -> Vec<BackupObject> {
        let json = format!(r#"{{"a":1.50,"text":"é\n{}"}}"#, "x".repeat(bytes));
        (0..count).map(|index| BackupObject { key: format!("pods/a/\"{index}"), json: json.clone().into() }).collect()
    }

    async fn written(objects: &[BackupObject], announced: usize) -> Result<Vec<u8>> {
        let mut file = Vec::new();
        let summary = BackupSummary { format: 1, version: 7, objects: announced as u64 };
        let mut writer = Writer::start(&mut file, summary).await?;
        for object in objects {
            writer.add(object.clone()).await?;
        }
        writer.finish().await?;
        Ok(file)
    }

    /// The objects that were handed out, and the error if there was one.
    async fn read(file: &[u8]) -> (Vec<BackupObject>, Option<String>) {
        let mut found = Vec::new();
        let reading = async {
            let mut reader = Reader::start(file).await?;
            while let Some(part) = reader.part().await? {
                found.extend(part);
            }
            anyhow::Ok(())
        };
        let error = reading.await.err().map(|error| format!("{error:#}"));
        (found, error)
    }

    #[tokio::test]
    async fn objects_come_back_byte_for_byte() {
        for objects in [objects(0, 0), objects(3, 10), objects(2, 1400 * 1024)] {
            assert!(read(&written(&objects, objects.len()).await.unwrap()).await == (objects, None));
        }
    }

    #[tokio::test]
    async fn a_snapshot_of_another_size_than_announced_is_no_backup() {
        assert!(written(&objects(2, 0), 3).await.unwrap_err().to_string().contains("fewer"));
        assert!(written(&objects(2, 0), 1).await.unwrap_err().to_string().contains("more"));
    }

    #[tokio::test]
    async fn every_cut_and_every_flipped_bit_is_noticed() {
        let file = written(&objects(2, 3), 2).await.unwrap();
        let header = file.iter().position(|byte| *byte == b'\n').unwrap();
        for place in 0..file.len() {
            let error = read(&file[..place]).await.1.unwrap();
            assert!(place < header || error == CUT_SHORT, "{place}: {error}");
            for bit in 0..8 {
                let mut flipped = file.clone();
                flipped[place] ^= 1 << bit;
                assert!(read(&flipped).await.1.is_some(), "bit {bit} of byte {place}");
            }
        }
        assert!(read(&file.repeat(2)).await.1.unwrap().contains("something follows"));
        assert_eq!(read(&vec![0; 3 << 20]).await.1.unwrap(), "it is not a Muster backup");
    }

    #[tokio::test]
    async fn a_damaged_file_never_gives_its_last_object() {
        let mut file = written(&objects(3, PART_BYTES), 3).await.unwrap();
        file[1000] = b'y';
        let (found, error) = read(&file).await;
        assert_eq!((found.len(), error.unwrap().as_str()), (2, "it is damaged: its checksum does not match"));
    }

    #[tokio::test]
    async fn a_later_layout_is_named() {
        let error = read(b"{\"musterBackup\":2,\"other\":true}\n").await.1;
        assert_eq!(error.unwrap(), "it has format 2, and this release reads format 1");
    }
}

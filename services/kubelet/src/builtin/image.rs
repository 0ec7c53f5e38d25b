//! Packs the running executable and its libraries as a container image, in `docker save`'s format.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ring::digest::{self, SHA256};
use serde_json::json;
use tar::{Builder, EntryType, Header};

use crate::machine::system::architecture;
use crate::support::{digest, names_in};

pub const REPOSITORY: &str = "muster.local/builtin";
/// The name that manifests use. It always means the kubelet's own build.
pub const STABLE_NAME: &str = "muster.local/builtin:1";
/// It reads the running executable even after an upgrade has replaced the file.
const EXECUTABLE: &str = "/proc/self/exe";

pub struct BuiltinImage {
    /// Changes with the executable and its libraries.
    pub name: String,
    /// Paths in the image, with their sources.
    files: BTreeMap<PathBuf, PathBuf>,
    /// Other names of the libraries, with their targets.
    links: BTreeMap<PathBuf, PathBuf>,
}

impl BuiltinImage {
    /// It reads no more than a header, so that a restart which finds the image in place is quick.
    pub fn survey() -> Result<Self> {
        let mut files = BTreeMap::from([(PathBuf::from("bin/muster"), PathBuf::from(EXECUTABLE))]);
        let mut links = BTreeMap::new();
        for library in libraries(&fs::read_to_string("/proc/self/maps")?) {
            let (Some(folder), Some(name)) = (library.parent(), library.file_name()) else { continue };
            // The loader asks for `libz.so.1`, which may be a link to the `libz.so.1.3` that is mapped.
            let is_alias =
                |other: &String| fs::read_link(folder.join(other)).is_ok_and(|target| target == Path::new(name));
            links.extend(
                names_in(folder)?.into_iter().filter(is_alias).map(|alias| (Path::new("lib").join(alias), name.into())),
            );
            files.insert(Path::new("lib").join(name), library.into());
        }
        if let Some(loader) = loader(&File::open(EXECUTABLE)?).context("cannot read the executable's header")? {
            let inside = loader.strip_prefix("/").unwrap_or(&loader).to_owned();
            links.remove(&inside);
            files.insert(inside, loader);
        }
        let stamps = files.values().map(|source| stamp(source)).collect::<Result<String>>()?;
        let name = format!("{REPOSITORY}:{}-{:016x}", env!("CARGO_PKG_VERSION"), digest(stamps.as_bytes()));
        Ok(Self { name, files, links })
    }

    pub fn write_archive(&self, to: &Path) -> io::Result<()> {
        let mut archive = Builder::new(BufWriter::new(File::create(to)?));
        let mut layer_header = header(EntryType::Regular, 0o644, 0);
        let (mut layer, mut hash) =
            (archive.append_writer(&mut layer_header, "layer.tar")?, digest::Context::new(&SHA256));
        self.write_layer(Hashing { inner: &mut layer, hash: &mut hash })?;
        layer.finish()?;
        let layer_id = hash.finish().as_ref().iter().fold("sha256:".to_owned(), |mut id, byte| {
            let _ = write!(id, "{byte:02x}");
            id
        });
        let config = json!({
            "architecture": architecture(),
            "os": "linux",
            "config": {"Env": ["PATH=/bin", "LD_LIBRARY_PATH=/lib"], "Entrypoint": ["/bin/muster"], "Cmd": ["pause"]},
            "rootfs": {"type": "layers", "diff_ids": [layer_id]},
        });
        let manifest =
            json!([{"Config": "config.json", "RepoTags": [self.name, STABLE_NAME], "Layers": ["layer.tar"]}]);
        for (name, content) in [("config.json", config.to_string()), ("manifest.json", manifest.to_string())] {
            archive.append_data(
                &mut header(EntryType::Regular, 0o644, content.len() as u64),
                name,
                content.as_bytes(),
            )?;
        }
        archive.into_inner()?.flush()
    }

    fn write_layer(&self, out: impl Write) -> io::Result<()> {
        let mut layer = Builder::new(out);
        let folders =
            self.files.keys().flat_map(|file| file.ancestors().skip(1)).filter(|folder| *folder != Path::new(""));
        let folders: BTreeMap<_, _> =
            folders.map(|folder| (folder, 0o755)).chain([(Path::new("tmp"), 0o1777)]).collect();
        for (folder, mode) in folders {
            layer.append_data(&mut header(EntryType::Directory, mode, 0), folder, io::empty())?;
        }
        for (path, source) in &self.files {
            let file = File::open(source)?;
            let size = file.metadata()?.len();
            layer.append_data(&mut header(EntryType::Regular, 0o755, size), path, file.take(size))?;
        }
        for (path, target) in &self.links {
            layer.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?;
        }
        layer.finish()
    }
}

/// Text that changes when a file does.
pub fn stamp(file: &Path) -> Result<String> {
    let found = fs::metadata(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(format!("{} {} {}.{}\n", found.ino(), found.len(), found.mtime(), found.mtime_nsec()))
}

fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn libraries(maps: &str) -> impl Iterator<Item = &Path> {
    let code = maps.lines().filter(|line| line.contains(" r-xp "));
    let files = code.filter_map(|line| Some(Path::new(line[line.find('/')?..].trim_end_matches(" (deleted)"))));
    files.filter(|file| file.file_name().is_some_and(|name| name.to_string_lossy().contains(".so")))
}

/// The dynamic loader that a 64-bit ELF file of this machine names. A static one names none.
fn loader(executable: &File) -> io::Result<Option<PathBuf>> {
    const PT_INTERP: u32 = 3;
    fn read<const N: usize>(file: &File, at: u64) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        file.read_exact_at(&mut bytes, at).map(|()| bytes)
    }
    let table = u64::from_ne_bytes(read(executable, 32)?);
    let (entry_size, entries) = (u16::from_ne_bytes(read(executable, 54)?), u16::from_ne_bytes(read(executable, 56)?));
    for entry in (0..u64::from(entries)).map(|index| table + index * u64::from(entry_size)) {
        if u32::from_ne_bytes(read(executable, entry)?) == PT_INTERP {
            let path: [u8; 512] = read(executable, u64::from_ne_bytes(read(executable, entry + 8)?))?;
            return Ok(path
                .split(|byte| *byte == 0)
                .next()
                .map(|path| String::from_utf8_lossy(path).into_owned().into()));
        }
    }
    Ok(None)
}

struct Hashing<'a, W> {
    inner: W,
    hash: &'a mut digest::Context,
}

impl<W: Write> Write for Hashing<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hash.update(bytes);
        self.inner.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

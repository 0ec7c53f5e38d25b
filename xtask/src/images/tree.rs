//! A file system made of this machine's files, written as a tar archive.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use tar::{Builder, EntryType, Header};

#[derive(Hash)]
enum Entry {
    Folder { mode: u32 },
    Copy(PathBuf),
    Link(PathBuf),
    Text(&'static str),
}

/// By path, so that a folder comes before what it holds.
#[derive(Default)]
pub struct Tree(BTreeMap<PathBuf, Entry>);

impl Tree {
    pub fn folder(&mut self, at: &str, mode: u32) {
        self.add(at.as_ref(), Entry::Folder { mode });
    }

    pub fn copy(&mut self, source: impl Into<PathBuf>, at: impl AsRef<Path>) {
        self.add(at.as_ref(), Entry::Copy(source.into()));
    }

    pub fn link(&mut self, at: impl AsRef<Path>, target: &str) {
        self.add(at.as_ref(), Entry::Link(target.into()));
    }

    pub fn text(&mut self, at: &str, text: &'static str) {
        self.add(at.as_ref(), Entry::Text(text));
    }

    pub fn program(&mut self, source: &Path, at: impl AsRef<Path>) -> Result<()> {
        self.copy(source, at);
        self.libraries_of(source)
    }

    /// Each goes where the loader found it here.
    pub fn libraries_of(&mut self, program: &Path) -> Result<()> {
        // It fails for a static program, which needs nothing.
        let listed = Command::new("ldd").arg(program).env_remove("LD_LIBRARY_PATH").output();
        let listed = listed.context("cannot run ldd, which is in Debian's libc-bin")?;
        let listed = String::from_utf8_lossy(&listed.stdout);
        for library in libraries(&listed).with_context(|| format!("{} cannot run here", program.display()))? {
            self.copy(library, library);
        }
        Ok(())
    }

    fn add(&mut self, at: &Path, entry: Entry) {
        let at = at.strip_prefix("/").unwrap_or(at);
        for folder in at.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty()) {
            self.0.entry(folder.into()).or_insert(Entry::Folder { mode: 0o755 });
        }
        self.0.insert(at.into(), entry);
    }

    /// Changes with the tree, with the size or time of a copied file, and with `settings`.
    pub fn fingerprint(&self, settings: &[&str]) -> Result<String> {
        let mut hasher = DefaultHasher::new();
        (&self.0, settings).hash(&mut hasher);
        for entry in self.0.values() {
            if let Entry::Copy(source) = entry {
                let found = fs::metadata(source).with_context(|| format!("cannot read {}", source.display()))?;
                (found.len(), found.mtime(), found.mtime_nsec()).hash(&mut hasher);
            }
        }
        Ok(format!("{:016x}", hasher.finish()))
    }

    pub fn write(&self, out: impl Write) -> Result<()> {
        let mut archive = Builder::new(out);
        for (at, entry) in &self.0 {
            let written = match entry {
                Entry::Folder { mode } => {
                    archive.append_data(&mut header(EntryType::Directory, *mode, 0), at, io::empty())
                }
                Entry::Link(target) => archive.append_link(&mut header(EntryType::Symlink, 0o777, 0), at, target),
                Entry::Text(text) => {
                    archive.append_data(&mut header(EntryType::Regular, 0o644, text.len() as u64), at, text.as_bytes())
                }
                Entry::Copy(source) => File::open(source).and_then(|file| {
                    let found = file.metadata()?;
                    // Whatever the umask was, a container's user must be able to read it.
                    let mode = if found.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
                    archive.append_data(&mut header(EntryType::Regular, mode, found.len()), at, file.take(found.len()))
                }),
            };
            written.with_context(|| format!("cannot pack {}", at.display()))?;
        }
        Ok(archive.finish()?)
    }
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

/// The files in what `ldd` prints.
fn libraries(listed: &str) -> Result<Vec<&str>> {
    let mut found = Vec::new();
    for line in listed.lines().map(str::trim) {
        match line.split_once(" => ").unwrap_or((line, line)) {
            (name, "not found") => bail!("its library {name} is missing"),
            (_, place) => {
                found.extend(place.rsplit_once(" (").map(|(file, _)| file).filter(|file| file.starts_with('/')))
            }
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_and_the_loader_are_found_and_a_missing_one_is_named() {
        let listed = "\tlinux-vdso.so.1 (0x1)\n\tlibc.so.6 => /my lib/libc.so.6 (0x2)\n\t/lib64/ld.so.2 (0x3)\n";
        assert_eq!(libraries(listed).unwrap(), ["/my lib/libc.so.6", "/lib64/ld.so.2"]);
        assert!(libraries("\tstatically linked\n").unwrap().is_empty());
        assert_eq!(libraries("\tlibz.so => not found").unwrap_err().to_string(), "its library libz.so is missing");
    }

    #[test]
    fn the_fingerprint_follows_a_copied_file() {
        let folder = tempfile::tempdir().unwrap();
        let (mut tree, file) = (Tree::default(), folder.path().join("file"));
        tree.copy(&file, "/bin/file");
        let prints = ["old", "newer"].map(|content| {
            fs::write(&file, content).unwrap();
            tree.fingerprint(&[]).unwrap()
        });
        assert_ne!(prints[0], prints[1]);
        assert_eq!(tree.fingerprint(&[]).unwrap(), prints[1]);
    }
}

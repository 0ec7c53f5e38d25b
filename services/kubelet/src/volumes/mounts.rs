//! Turns a container's `volumeMounts` into paths on the node.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::{Container, Pod, VolumeMount};

use super::{SUB_PATHS, Volumes, sub_path};
use crate::pod::environment::expand_path;
use crate::pod::projection::{self, path_below};
use crate::pod::spec::PodExt;
use crate::runtime::{Fault, MountSource, Uid};
use crate::support::blocking;

struct Planned {
    volume: String,
    source: MountSource,
    /// The part of the volume, and where to show it.
    part: Option<(PathBuf, PathBuf)>,
    /// Where the container sees it.
    target: PathBuf,
    /// The kubelet writes the volume's files.
    is_projected: bool,
}

impl Volumes {
    /// One for each of the container's mounts, in order. The pod's volumes must have been set up.
    pub async fn mounts(
        &self,
        uid: &Uid,
        pod: &Pod,
        container: &Container,
        env: &[(String, String)],
    ) -> Result<Vec<MountSource>, Fault> {
        let plan = |(position, mount): (usize, &VolumeMount)| {
            let ready =
                self.find(uid, &mount.name).with_context(|| format!("the pod has no volume {:?}", mount.name))?;
            let volume = pod.spec().volumes.iter().flatten().find(|volume| volume.name == mount.name);
            let point = || self.folders.of(uid).join(SUB_PATHS).join(format!("{}.{position}", container.name));
            Ok(Planned {
                volume: mount.name.clone(),
                source: MountSource {
                    path: ready.path,
                    is_read_only: ready.is_read_only || mount.read_only == Some(true),
                },
                part: part_of(mount, env)?.map(|part| (part, point())),
                target: Path::new("/").join(&mount.mount_path),
                is_projected: volume.and_then(projection::of).is_some(),
            })
        };
        let made = async {
            let planned = container.volume_mounts.iter().flatten().enumerate().map(plan).collect::<Result<_>>()?;
            blocking(move || make(planned)).await
        };
        made.await.map_err(|error| Fault::new(Fault::CONFIG, error))
    }
}

/// Unset for the whole volume.
fn part_of(mount: &VolumeMount, env: &[(String, String)]) -> Result<Option<PathBuf>> {
    let text = match mount.sub_path_expr.as_deref().filter(|expression| !expression.is_empty()) {
        Some(expression) => expand_path(expression, env).map_err(|why| anyhow!(why))?,
        None => mount.sub_path.clone().unwrap_or_default(),
    };
    // The text is not shown, since a variable may hold a secret.
    let Some(part) = path_below(&text) else {
        bail!("the subPath for volumeMount {:?} must be a relative path without '..'", mount.name)
    };
    Ok(Some(part).filter(|part| !part.as_os_str().is_empty()))
}

fn make(mut planned: Vec<Planned>) -> Result<Vec<MountSource>> {
    for Planned { volume, source, part, is_projected, .. } in &mut planned {
        let Some((part, point)) = part else { continue };
        if *is_projected && !source.path.join(&part).exists() {
            // A folder made inside the volume would hide an optional key that comes later.
            sub_path::leave_empty(point)?;
            source.path.clone_from(point);
            continue;
        }
        // A host path of no type need not exist yet.
        let present = if source.path.exists() { Ok(()) } else { fs::create_dir_all(&source.path) };
        let mounted = present.map_err(Into::into).and_then(|()| sub_path::mount(&source.path, part, point));
        mounted.with_context(|| format!("failed to prepare subPath for volumeMount {volume:?}"))?;
        source.path.clone_from(point);
    }
    for outer in planned.iter().filter(|outer| outer.is_projected) {
        for inner in &planned {
            let below = inner.target.strip_prefix(&outer.target).ok().and_then(|below| path_below(below.to_str()?));
            let below = below.filter(|below| !below.as_os_str().is_empty());
            if let Some(point) = below.map(|below| outer.source.path.join(below)).filter(|point| !point.exists()) {
                make_point(&point, inner).with_context(|| format!("cannot make room for {:?}", inner.target))?;
            }
        }
    }
    Ok(planned.into_iter().map(|each| each.source).collect())
}

/// The runtime cannot make a mount point inside a volume that the container gets read-only.
fn make_point(point: &Path, inner: &Planned) -> std::io::Result<()> {
    if inner.source.path.is_dir() || !inner.source.path.exists() {
        return fs::create_dir_all(point);
    }
    fs::create_dir_all(point.parent().unwrap_or(point))?;
    File::create(point).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_that_a_projected_volume_lacks_leaves_no_trace_in_it() {
        let root = crate::testing::folder_with(&[("volume/other", "")]);
        let (path, point) = (root.path().join("volume"), root.path().join("points/main.0"));
        let (source, part) =
            (MountSource { path: path.clone(), is_read_only: true }, Some(("key".into(), point.clone())));
        let made = make(vec![Planned { volume: "v".into(), source, part, target: "/key".into(), is_projected: true }]);
        assert_eq!(made.unwrap()[0].path, point);
        assert!(point.is_dir() && !path.join("key").exists());
    }

    #[test]
    fn an_expression_needs_its_variables_and_must_stay_inside() {
        let env =
            [("POD", "web"), ("UP", "a/../.."), ("ROOT", "/etc"), ("EMPTY", "")].map(|(k, v)| (k.into(), v.into()));
        let part = |expression: &str| {
            let mount = VolumeMount { sub_path_expr: Some(expression.into()), ..VolumeMount::default() };
            part_of(&mount, &env).map_err(|error| error.to_string())
        };
        assert_eq!([part("logs/$(POD)/"), part(".")], [Ok(Some("logs/web".into())), Ok(None)]);
        assert_eq!(part("$(EMPTY)/$(UNSET)/$$(NOT)"), Err("missing value for EMPTY, UNSET".into()));
        assert!(["$(UP)", "$(ROOT)"].iter().all(|it| part(it).unwrap_err().contains("must be a relative path")));
    }
}

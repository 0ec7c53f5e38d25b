//! Validation of a pod's volumes, and of where its containers mount them.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Container, DownwardAPIVolumeFile, KeyToPath, Volume, VolumeMount, VolumeProjection};
use muster_objects::{Quantity, names};
use serde_json::Value;

use super::environment::{FILE_FIELDS, check_field_reference, check_resource_reference};
use crate::field::{Field, list_of, text_of};
use crate::json::Read;

pub type Volumes<'a> = BTreeMap<&'a str, &'a Volume>;

pub const HOST_PATH_TYPES: &[&str] =
    &["BlockDevice", "CharDevice", "Directory", "DirectoryOrCreate", "File", "FileOrCreate", "Socket"];

/// `untyped` is the same list as JSON, where a volume's sources can be counted without naming all thirty.
pub fn check_volumes<'a>(volumes: &'a [Volume], untyped: &Value, at: &Field) -> Volumes<'a> {
    let mut by_name = Volumes::new();
    for ((volume, untyped), at) in at.each(volumes.iter().zip(untyped.items())) {
        at.child("name").present_and_spelled(&volume.name, names::check_dns_label);
        if by_name.insert(&volume.name, volume).is_some() {
            at.child("name").duplicate(&volume.name);
        }
        let mut sources: Vec<_> = untyped.entries().map(|(key, _)| key).filter(|key| *key != "name").collect();
        // Kubernetes blames the less common source.
        sources.sort_by_key(|source| !matches!(source.as_str(), "emptyDir" | "hostPath"));
        for surplus in sources.iter().skip(1) {
            at.child(surplus).forbidden("a volume can have only one source");
        }
        check_storage(volume, &at);
        check_files(volume, &at);
    }
    by_name
}

/// The sources that give a pod a folder to use.
fn check_storage(volume: &Volume, at: &Field) {
    let size_limit = volume.empty_dir.as_ref().and_then(|folder| folder.size_limit.as_ref());
    if size_limit.is_some_and(|limit| limit.0.parse().is_ok_and(Quantity::is_negative)) {
        at.child("emptyDir.sizeLimit").forbidden("must not be negative");
    }
    if let Some(host) = &volume.host_path {
        at.child("hostPath.path").present_and_spelled(&host.path, check_no_way_up);
        at.child("hostPath.type").one_of_if_set(&host.type_, HOST_PATH_TYPES);
    }
    if let Some(claim) = &volume.persistent_volume_claim {
        at.child("persistentVolumeClaim.claimName").present(&claim.claim_name);
    }
    if let Some(nfs) = &volume.nfs {
        at.child("nfs.server").present(&nfs.server);
        let is_absolute = |path: &str| if path.starts_with('/') { Ok(()) } else { Err("must be an absolute path") };
        at.child("nfs.path").present_and_spelled(&nfs.path, is_absolute);
    }
    if let Some(csi) = &volume.csi {
        at.child("csi.driver").present(&csi.driver);
    }
    if volume.ephemeral.as_ref().is_some_and(|ephemeral| ephemeral.volume_claim_template.is_none()) {
        at.child("ephemeral.volumeClaimTemplate").required("");
    }
}

/// The sources that show objects as files.
fn check_files(volume: &Volume, at: &Field) {
    if let Some(source) = &volume.config_map {
        let at = at.child("configMap");
        at.child("name").present(&source.name);
        check_mode(source.default_mode, &at.child("defaultMode"));
        check_keys(&source.items, &at);
    }
    if let Some(source) = &volume.secret {
        let at = at.child("secret");
        at.child("secretName").present(text_of(&source.secret_name));
        check_mode(source.default_mode, &at.child("defaultMode"));
        check_keys(&source.items, &at);
    }
    if let Some(source) = &volume.downward_api {
        let at = at.child("downwardAPI");
        check_mode(source.default_mode, &at.child("defaultMode"));
        list_of(&source.items).iter().for_each(|file| check_own_file(file, &at));
    }
    if let Some(source) = &volume.projected {
        check_mode(source.default_mode, &at.child("projected.defaultMode"));
        at.child("projected.sources").each(list_of(&source.sources)).for_each(|(part, at)| check_projection(part, &at));
    }
}

fn check_projection(part: &VolumeProjection, at: &Field) {
    if let Some(source) = &part.config_map {
        at.child("configMap.name").present(&source.name);
        check_keys(&source.items, &at.child("configMap"));
    }
    if let Some(source) = &part.secret {
        at.child("secret.name").present(&source.name);
        check_keys(&source.items, &at.child("secret"));
    }
    for file in part.downward_api.iter().flat_map(|source| list_of(&source.items)) {
        check_own_file(file, &at.child("downwardAPI"));
    }
    if let Some(token) = &part.service_account_token {
        at.child("serviceAccountToken.expirationSeconds").within(token.expiration_seconds, 600..=1 << 32);
        at.child("serviceAccountToken.path").present_and_spelled(&token.path, check_file_path);
    }
}

fn check_keys(items: &Option<Vec<KeyToPath>>, at: &Field) {
    for (item, at) in at.child("items").each(list_of(items)) {
        at.child("key").present(&item.key);
        at.child("path").present_and_spelled(&item.path, check_file_path);
        check_mode(item.mode, &at.child("mode"));
    }
}

/// A file that holds one of the pod's own fields or resources.
fn check_own_file(file: &DownwardAPIVolumeFile, at: &Field) {
    at.child("path").present_and_spelled(&file.path, check_file_path);
    check_mode(file.mode, &at.child("mode"));
    match (&file.field_ref, &file.resource_field_ref) {
        (Some(field), None) => check_field_reference(field, FILE_FIELDS, &at.child("fieldRef")),
        (None, Some(resource)) => {
            at.child("resourceFieldRef.containerName").present(text_of(&resource.container_name));
            check_resource_reference(resource, &at.child("resourceFieldRef"));
        }
        (Some(_), Some(_)) => at.invalid(&file.path, "cannot have both fieldRef and resourceFieldRef"),
        (None, None) => at.required("give fieldRef or resourceFieldRef"),
    }
}

fn check_mode(mode: Option<i32>, at: &Field) {
    if let Some(mode) = mode.filter(|mode| !(0..=0o777).contains(mode)) {
        at.invalid(mode, "must be from 0 to 0777 in octal, which is 511 in decimal");
    }
}

pub fn check_mounts(container: &Container, volumes: &Volumes, at: &Field) {
    let privileged = container.security_context.as_ref().is_some_and(|context| context.privileged == Some(true));
    let mut paths = BTreeSet::new();
    let list = at.child("volumeMounts");
    for (mount, at) in list.each(list_of(&container.volume_mounts)) {
        if at.child("name").present(&mount.name) && !volumes.contains_key(mount.name.as_str()) {
            at.child("name").not_found(&mount.name);
        }
        if at.child("mountPath").present(&mount.mount_path) && !paths.insert(&mount.mount_path) {
            at.child("mountPath").invalid(&mount.mount_path, "must be unique");
        }
        if !text_of(&mount.sub_path).is_empty() && !text_of(&mount.sub_path_expr).is_empty() {
            at.child("subPathExpr").invalid(&mount.sub_path_expr, "cannot be given together with subPath");
        }
        // Kubernetes leaves the mount's index out of these paths.
        check_mount_options(mount, privileged, &list);
    }
    for (device, at) in at.child("volumeDevices").each(list_of(&container.volume_devices)) {
        match volumes.get(device.name.as_str()) {
            None => at.child("name").not_found(&device.name),
            Some(volume) if volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some() => {}
            Some(_) => at.child("name").invalid(&device.name, "only a claimed volume can be a block device"),
        }
        at.child("devicePath").present_and_spelled(&device.device_path, check_no_way_up);
        if !paths.insert(&device.device_path) {
            at.child("devicePath").invalid(&device.device_path, "must be unique");
        }
    }
}

fn check_mount_options(mount: &VolumeMount, privileged: bool, at: &Field) {
    at.child("subPath").spelled_if_set(&mount.sub_path, check_relative_path);
    at.child("subPathExpr").spelled_if_set(&mount.sub_path_expr, check_relative_path);
    at.child("mountPropagation").one_of_if_set(&mount.mount_propagation, &["Bidirectional", "HostToContainer", "None"]);
    let propagation = text_of(&mount.mount_propagation);
    if propagation == "Bidirectional" && !privileged {
        at.child("mountPropagation").forbidden("Bidirectional needs a privileged container");
    }
    at.child("recursiveReadOnly").one_of_if_set(&mount.recursive_read_only, &["Disabled", "Enabled", "IfPossible"]);
    if matches!(text_of(&mount.recursive_read_only), "Enabled" | "IfPossible")
        && (mount.read_only != Some(true) || !matches!(propagation, "" | "None"))
    {
        at.child("recursiveReadOnly").forbidden("needs a mount that is readOnly and has no mountPropagation");
    }
}

pub fn check_no_way_up(path: &str) -> Result<(), &'static str> {
    if path.split('/').any(|segment| segment == "..") { Err("must not contain '..'") } else { Ok(()) }
}

pub fn check_relative_path(path: &str) -> Result<(), &'static str> {
    if path.starts_with('/') { Err("must be a relative path") } else { check_no_way_up(path) }
}

/// Names that start with two dots are kept for swapping a volume's files atomically.
fn check_file_path(path: &str) -> Result<(), &'static str> {
    if path.starts_with("..") { Err("must not start with '..'") } else { check_relative_path(path) }
}

//! Fixtures for this crate's tests.

use std::fs;

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, content).unwrap();
    }
    folder
}

pub fn pod_with(spec: Value) -> Pod {
    let metadata = json!({"name": "app", "namespace": "shop", "uid": "u1", "labels": {"tier": "web"}});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

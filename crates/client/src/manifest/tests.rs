use serde_json::json;

use super::*;

const POD: &str = "\
apiVersion: v1
kind: Pod
metadata:
  name: web
  labels:
    example.com/tier: front
spec:
  containers:
  - name: web
    image: hello
";

fn pod() -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": "web", "labels": {"example.com/tier": "front"}},
        "spec": {"containers": [{"name": "web", "image": "hello"}]},
    })
}

/// The manifests, or the error with the temporary folder left out.
fn read(contents: impl AsRef<[u8]>) -> Result<Vec<Manifest>, String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("m.yaml");
    fs::write(&file, contents).unwrap();
    read_manifests(&[file]).map_err(|error| format!("{error:#}").replace(&format!("{}/", folder.path().display()), ""))
}

fn objects(contents: impl AsRef<[u8]>) -> Vec<Value> {
    read(contents).unwrap().into_iter().map(|manifest| manifest.object).collect()
}

#[track_caller]
fn assert_refused(contents: impl AsRef<[u8]>, start: &str, part: &str) {
    let error = read(contents).unwrap_err();
    assert!(error.starts_with(start) && error.contains(part), "{error}");
}

#[test]
fn the_same_object_is_read_however_the_file_was_saved() {
    let marked = format!("\u{feff}{POD}");
    let tabbed_json = format!("{:#}", pod()).replace("  ", "\t");
    let variants: [Vec<u8>; 9] = [
        POD.replace('\n', "\r\n").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        POD.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.into(),
        format!("# about\n---\n---\n# nothing\n---\n{POD}---\n").into(),
        tabbed_json.into(),
        json!({"apiVersion": "v1", "kind": "List", "items": [pod()]}).to_string().into(),
        json!({"apiVersion": "v1", "kind": "PodList", "items": [{"metadata": pod()["metadata"], "spec": pod()["spec"]}]})
            .to_string()
            .into(),
    ];
    for variant in variants {
        assert_eq!(objects(&variant), [pod()], "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn json_objects_may_follow_one_another() {
    let manifests = read(format!("{}\n\n{}\n", pod(), pod())).unwrap();
    assert_eq!(manifests.iter().map(|each| each.origin.rsplit(':').next().unwrap()).collect::<Vec<_>>(), ["1", "3"]);
}

#[test]
fn anchors_octal_modes_and_null_lists_are_understood() {
    let extra = "    env:\n  volumes:\n  - &first {name: a, secret: {defaultMode: 0644}}\n  - {<<: *first, name: b}\n";
    let volumes = &objects(format!("{POD}{extra}"))[0]["spec"]["volumes"];
    assert_eq!(volumes[1], json!({"name": "b", "secret": {"defaultMode": 420}}));
}

#[test]
fn a_whole_number_may_be_written_with_a_point() {
    assert_eq!(objects(format!("{POD}  priority: 80.0\n"))[0]["spec"]["priority"].to_string(), "80");
}

#[test]
fn a_fault_names_its_file_line_and_field() {
    for bare in ["no", "on", "1.10", "007"] {
        assert_refused(POD.replace("front", bare), "m.yaml:6: Pod \"web\": metadata.labels", "in quotes");
    }
    assert_refused(format!("{POD}---\n{POD}    imag: x\n"), "m.yaml:22: ", "spec.containers[0].imag: unknown field");
    assert_refused(POD.replace("  name: web\n  l", "  l"), "m.yaml:3: ", "metadata.name: Required");
    assert_refused(format!("{POD}    image: again\n"), "m.yaml:11: ", "image");
    assert_refused(POD.replace("  name: web\n  l", "\tname: web\n  l"), "m.yaml:4: ", "tab");
    assert_refused([POD.as_bytes(), b"# caf\xe9\n"].concat(), "m.yaml:11: ", "UTF-8");
    assert_refused(format!("kind: List\nitems:\n- {}\n- 7\n", pod()), "m.yaml:4: ", "expected an object");
    assert_refused("{\"kind\": \"Pod\",\n\"kind\": \"Node\"}", "m.yaml:2: ", "kind");
    assert_refused("# nothing\n", "there are no objects in m.yaml", "");
}

#[test]
fn a_refusal_of_a_missing_field_points_at_its_parent() {
    let error = ApiError::invalid("Pod", "web", vec![Cause::required("spec.containers[0].ports[0].name", "")]);
    let [fault] = read(POD).unwrap()[0].explain(&error).try_into().unwrap();
    assert!(fault.ends_with("m.yaml:9: Pod \"web\": spec.containers[0].ports[0].name: Required value"), "{fault}");
}

#[test]
fn aliases_and_nesting_are_bounded() {
    let doubling: String = (1..40).map(|level| format!("k{level}: &k{level} [*k{0}, *k{0}]\n", level - 1)).collect();
    assert_refused(format!("k0: &k0 x\n{doubling}"), "m.yaml:", "");
    assert_refused("[".repeat(100_000), "m.yaml:1: ", "");
}

#[test]
fn a_folder_gives_its_manifests_in_order_of_name() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["b.yml", "a.YAML", "c.json", "notes.txt", "._a.yaml"] {
        fs::write(folder.path().join(name), POD.replace("name: web", &format!("name: {name}"))).unwrap();
    }
    let manifests = read_manifests(&[folder.path().into()]).unwrap();
    assert_eq!(manifests.iter().map(Manifest::name).collect::<Vec<_>>(), ["a.YAML", "b.yml", "c.json"]);
}

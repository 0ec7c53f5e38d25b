//! Which of a pod's registry logins fit an image.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;

use crate::runtime::Login;
use crate::supplies::Stock;
use crate::supplies::need::pull_secret_names;
use crate::supplies::views::Secret;

const DOCKER_HUB: &str = "docker.io";

#[derive(Default)]
pub struct Keyring<'a> {
    /// In the order in which to try them.
    pub logins: Vec<Login>,
    /// The Secrets that are missing, or hold no Docker configuration.
    pub unusable: Vec<&'a str>,
}

/// By registry, perhaps with a path.
type Entries = BTreeMap<String, Entry>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    username: String,
    password: String,
    /// `USERNAME:PASSWORD` in base64. It wins over the two.
    auth: String,
}

/// The longest match comes first, and among equals the earlier Secret.
pub fn for_image<'a>(pod: &'a Pod, stock: &Stock, image: &str) -> Keyring<'a> {
    let (mut keyring, mut found, wanted) = (Keyring::default(), Vec::new(), Place::of_image(image));
    for name in pull_secret_names(pod) {
        let Some(entries) = stock.secret(pod, name).ok().flatten().and_then(entries) else {
            keyring.unusable.push(name);
            continue;
        };
        for (key, entry) in entries {
            let place = Place::of_key(&key);
            let closeness = (place.path.len(), !place.host.contains('*'));
            found.extend(place.covers(&wanted).then(|| entry.login()).flatten().map(|login| (closeness, login)));
        }
    }
    found.sort_by_key(|(closeness, _)| std::cmp::Reverse(*closeness));
    keyring.logins.extend(found.into_iter().map(|(_, login)| login));
    keyring
}

fn entries(secret: &Secret) -> Option<Entries> {
    #[derive(Deserialize)]
    struct Config {
        auths: Entries,
    }
    let under = |key: &str| secret.data.get(key).map(|content| &content.0);
    match &*secret.kind {
        "kubernetes.io/dockerconfigjson" => {
            Some(serde_json::from_slice::<Config>(under(".dockerconfigjson")?).ok()?.auths)
        }
        "kubernetes.io/dockercfg" => serde_json::from_slice(under(".dockercfg")?).ok(),
        _ => None,
    }
}

impl Entry {
    fn login(self) -> Option<Login> {
        if self.auth.is_empty() {
            return Some(Login { username: self.username, password: self.password });
        }
        // It is often made by hand: with line breaks, or with no padding.
        let mut encoded: String = self.auth.split_whitespace().collect();
        encoded.push_str(&"=".repeat(encoded.len().next_multiple_of(4) - encoded.len()));
        let decoded: ByteString = serde_json::from_value(encoded.into()).ok()?;
        let (username, password) = str::from_utf8(&decoded.0).ok()?.split_once(':')?;
        Some(Login { username: username.into(), password: password.into() })
    }
}

struct Place<'a> {
    /// With its port, if it has one.
    host: &'a str,
    path: String,
}

impl<'a> Place<'a> {
    fn new(host: &'a str, path: &str) -> Self {
        let is_hub = matches!(host, "index.docker.io" | "registry-1.docker.io");
        Self { host: if is_hub { DOCKER_HUB } else { host }, path: path.trim_matches('/').into() }
    }

    fn of_image(image: &'a str) -> Self {
        let name = image.split('@').next().unwrap_or(image);
        let name = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(name, _)| name);
        let named = name.split_once('/').filter(|(first, _)| first.contains(['.', ':']) || *first == "localhost");
        let (host, path) = named.unwrap_or((DOCKER_HUB, name));
        let mut place = Self::new(host, path);
        if place.host == DOCKER_HUB && !path.contains('/') {
            place.path.insert_str(0, "library/");
        }
        place
    }

    /// Such as `https://index.docker.io/v1/` or `*.example.com/team`.
    fn of_key(key: &'a str) -> Self {
        let key = key.split_once("://").map_or(key, |(_, rest)| rest);
        let (host, path) = key.split_once('/').unwrap_or((key, ""));
        Self::new(host, path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path))
    }

    fn covers(&self, image: &Place) -> bool {
        let [(own, own_port), (its, its_port)] =
            [self.host, image.host].map(|it| it.rsplit_once(':').unwrap_or((it, "")));
        own_port == its_port
            && own.split('.').count() == its.split('.').count()
            && own.split('.').zip(its.split('.')).all(|(pattern, label)| fits(pattern, label))
            && image.path.starts_with(&self.path)
    }
}

/// `*` stands for any part of one label.
fn fits(pattern: &str, label: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == label };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = label.strip_prefix(head).and_then(|label| label.strip_suffix(tail));
    between
        .and_then(|between| middle.split('*').try_fold(between, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::supplies::need::{Named, Need};
    use crate::testing::pod_with;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let cases = [
            ("https://index.docker.io/v1/", "nginx:1", true),
            ("docker.io/library", "docker.io/nginx@sha256:ab", true),
            ("https://index.docker.io/v1/", "example.com/nginx", false),
            ("localhost:5000", "localhost:5000/app:1", true),
            ("localhost:5000", "localhost/app:5000", false),
            ("*.example.com", "eu.example.com/app", true),
            ("*.example.com", "example.com/app", false),
            ("*.example.com", "a.eu.example.com/app", false),
            ("r*-*u.example.com", "reg-eu.example.com/app", true),
            ("example.com", "example.com.evil.org/app", false),
            ("example.com/team", "example.com/other/app", false),
        ];
        for (key, image, is_covered) in cases {
            assert_eq!(Place::of_key(key).covers(&Place::of_image(image)), is_covered, "{key} {image}");
        }
    }

    #[test]
    fn the_closest_login_comes_first_and_unusable_secrets_are_named() {
        let pod = pod_with(json!({"imagePullSecrets": [{"name": "old"}, {"name": "new"}, {"name": "absent"}]}));
        let secret = |kind: &str, config: serde_json::Value| {
            let data = json!({format!(".{kind}"): ByteString(config.to_string().into())});
            json!({"type": format!("kubernetes.io/{kind}"), "data": data})
        };
        let old =
            secret("dockercfg", json!({"r.io": {"username": "wide", "password": "p"}, "s.io": {"username": "no"}}));
        let new = secret("dockerconfigjson", json!({"auths": {"r.io/team": {"auth": "bmFycm93OnA6cQ\n"}}}));
        let stock = Stock::default()
            .with(Need::Secret(Named::beside(&pod, "old")), json!({"old": old}))
            .with(Need::Secret(Named::beside(&pod, "new")), json!({"new": new}));
        let Keyring { logins, unusable } = for_image(&pod, &stock, "r.io/team/app:1");
        let logins: Vec<_> = logins.iter().map(|login| (&*login.username, &*login.password)).collect();
        assert_eq!((logins, unusable), (vec![("narrow", "p:q"), ("wide", "p")], vec!["absent"]));
    }
}

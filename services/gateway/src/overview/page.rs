//! The status page's files. They say nothing about the cluster, so they need no sign-in.

use http::header::{CONTENT_SECURITY_POLICY, LOCATION, REFERRER_POLICY};
use http::{HeaderValue, StatusCode};

use crate::reply::{self, Response};

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Each file's path below `/ui/`, its type and its text.
const FILES: [(&str, &str, &str); 11] = [
    ("", "text/html; charset=utf-8", include_str!("../../ui/index.html")),
    ("style.css", "text/css; charset=utf-8", include_str!("../../ui/style.css")),
    ("icon.svg", "image/svg+xml", include_str!("../../ui/icon.svg")),
    ("app.js", SCRIPT, include_str!("../../ui/app.js")),
    ("dom.js", SCRIPT, include_str!("../../ui/dom.js")),
    ("events.js", SCRIPT, include_str!("../../ui/events.js")),
    ("feed.js", SCRIPT, include_str!("../../ui/feed.js")),
    ("nodes.js", SCRIPT, include_str!("../../ui/nodes.js")),
    ("session.js", SCRIPT, include_str!("../../ui/session.js")),
    ("usage.js", SCRIPT, include_str!("../../ui/usage.js")),
    ("workloads.js", SCRIPT, include_str!("../../ui/workloads.js")),
];
/// With trusted types required and no policy allowed, the browser refuses to parse any string as markup or code.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

pub fn asset(path: &str) -> Option<Response> {
    if path == "/ui" {
        let mut redirect = reply::text(StatusCode::PERMANENT_REDIRECT, "");
        redirect.headers_mut().insert(LOCATION, HeaderValue::from_static("ui/"));
        return Some(redirect);
    }
    let name = path.strip_prefix("/ui/")?;
    let (_, content_type, text) = FILES.into_iter().find(|(each, ..)| *each == name)?;
    let mut response = reply::whole(StatusCode::OK, content_type, text);
    let headers = [(CONTENT_SECURITY_POLICY, POLICY), (REFERRER_POLICY, "no-referrer")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Some(response)
}

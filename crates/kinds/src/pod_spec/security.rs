//! Validation of security contexts and host namespaces.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use k8s_openapi::api::core::v1::{AppArmorProfile, PodSecurityContext, PodSpec, SeccompProfile, SecurityContext};

use super::chosen;
use super::volumes::check_relative_path;
use crate::field::{Field, list_of};

const USER_AND_GROUP_IDS: RangeInclusive<i64> = 0..=i32::MAX as i64;
const PROFILE_TYPES: &[&str] = &["Localhost", "RuntimeDefault", "Unconfined"];

pub fn check_pod(spec: &PodSpec, at: &Field) {
    let is_on = |flag: Option<bool>| flag == Some(true);
    if is_on(spec.share_process_namespace) && is_on(spec.host_pid) {
        // The field is on the spec itself, but this is where Kubernetes reports it.
        at.child("securityContext.shareProcessNamespace").invalid(true, "cannot be combined with hostPID");
    }
    if spec.host_users == Some(false) {
        for name in chosen([
            ("hostNetwork", is_on(spec.host_network)),
            ("hostPID", is_on(spec.host_pid)),
            ("hostIPC", is_on(spec.host_ipc)),
        ]) {
            at.child(name).forbidden("cannot be combined with hostUsers: false");
        }
    } else {
        for (list, containers) in super::container_lists(spec) {
            for (container, at) in at.child(list).each(containers) {
                if container.security_context.as_ref().and_then(|it| it.proc_mount.as_deref()) == Some("Unmasked") {
                    at.child("securityContext.procMount").invalid("Unmasked", "needs hostUsers: false");
                }
            }
        }
    }
    if let Some(context) = &spec.security_context {
        check_pod_context(context, &at.child("securityContext"));
        check_sysctls(context, spec, &at.child("securityContext.sysctls"));
    }
}

fn check_pod_context(context: &PodSecurityContext, at: &Field) {
    at.child("runAsUser").within(context.run_as_user, USER_AND_GROUP_IDS);
    at.child("runAsGroup").within(context.run_as_group, USER_AND_GROUP_IDS);
    at.child("fsGroup").within(context.fs_group, USER_AND_GROUP_IDS);
    for (group, at) in at.child("supplementalGroups").each(list_of(&context.supplemental_groups)) {
        at.within(Some(*group), USER_AND_GROUP_IDS);
    }
    at.child("fsGroupChangePolicy").one_of_if_set(&context.fs_group_change_policy, &["Always", "OnRootMismatch"]);
    at.child("supplementalGroupsPolicy").one_of_if_set(&context.supplemental_groups_policy, &["Merge", "Strict"]);
    at.child("seLinuxChangePolicy").one_of_if_set(&context.se_linux_change_policy, &["MountOption", "Recursive"]);
    check_profiles(&context.seccomp_profile, &context.app_armor_profile, at);
}

fn check_sysctls(context: &PodSecurityContext, spec: &PodSpec, at: &Field) {
    let mut seen = BTreeSet::new();
    for (sysctl, at) in at.each(list_of(&context.sysctls)) {
        let (name, at) = (&sysctl.name, at.child("name"));
        at.present_and_spelled(name, check_sysctl_name);
        if !seen.insert(name) {
            at.duplicate(name);
        }
        let is_under = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.replace('/', ".").starts_with(prefix));
        if (spec.host_network == Some(true) && is_under(&["net."]))
            || (spec.host_ipc == Some(true) && is_under(&["kernel.shm", "kernel.msg", "kernel.sem", "fs.mqueue."]))
        {
            at.invalid(name, "would change the host, whose namespace the pod shares");
        }
    }
}

fn check_sysctl_name(name: &str) -> Result<(), &'static str> {
    let is_plain = |each: char| each.is_ascii_lowercase() || each.is_ascii_digit();
    let is_segment = |segment: &str| {
        segment.starts_with(is_plain)
            && segment.ends_with(is_plain)
            && segment.chars().all(|each| is_plain(each) || each == '-' || each == '_')
    };
    if name.len() <= 253 && name.split(['.', '/']).all(is_segment) {
        Ok(())
    } else {
        Err("must be the name of a kernel parameter, such as net.core.somaxconn")
    }
}

pub fn check_container(context: &SecurityContext, at: &Field) {
    at.child("runAsUser").within(context.run_as_user, USER_AND_GROUP_IDS);
    at.child("runAsGroup").within(context.run_as_group, USER_AND_GROUP_IDS);
    at.child("procMount").one_of_if_set(&context.proc_mount, &["Default", "Unmasked"]);
    check_profiles(&context.seccomp_profile, &context.app_armor_profile, at);
    if context.allow_privilege_escalation == Some(false) {
        let mut added = context.capabilities.iter().flat_map(|capabilities| list_of(&capabilities.add));
        for grant in chosen([
            ("privileged", context.privileged == Some(true)),
            ("CAP_SYS_ADMIN", added.any(|capability| capability == "CAP_SYS_ADMIN")),
        ]) {
            at.invalid(grant, "cannot be combined with allowPrivilegeEscalation: false");
        }
    }
}

fn check_profiles(seccomp: &Option<SeccompProfile>, app_armor: &Option<AppArmorProfile>, at: &Field) {
    if let Some(profile) = seccomp {
        let at = at.child("seccompProfile");
        check_profile(&profile.type_, &profile.localhost_profile, &at);
        at.child("localhostProfile").spelled_if_set(&profile.localhost_profile, check_relative_path);
    }
    if let Some(profile) = app_armor {
        check_profile(&profile.type_, &profile.localhost_profile, &at.child("appArmorProfile"));
    }
}

fn check_profile(kind: &str, local_name: &Option<String>, at: &Field) {
    if at.child("type").present(kind) {
        at.child("type").one_of(kind, PROFILE_TYPES);
    }
    match (kind == "Localhost", local_name.as_deref()) {
        (true, None | Some("")) => at.child("localhostProfile").required("the type Localhost needs a profile"),
        (false, Some(name)) => at.child("localhostProfile").invalid(name, "needs the type Localhost"),
        _ => {}
    }
}

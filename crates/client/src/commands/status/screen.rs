//! A report as text. It fits one screen however large the cluster is.

use muster_objects::summary::NodeState;

use super::{ControlPlane, Node, Report, Role, Workload};
use crate::output::{Tone, printable};

/// Of the nodes, and of the workloads.
const MAX_ROWS: usize = 5;
const MAX_NAME_WIDTH: usize = 48;
const STATE_WIDTH: usize = 11;

struct Row {
    name: String,
    tone: Tone,
    state: String,
    note: String,
}

fn row(name: &str, is_well: bool, state: &str, note: &str) -> Row {
    Row { name: printable(name), tone: tone(is_well), state: state.into(), note: note.into() }
}

fn tone(is_well: bool) -> Tone {
    if is_well { Tone::Good } else { Tone::Bad }
}

pub fn draw(report: &Report) -> String {
    let mut sections = Vec::new();
    if let Some(plane @ ControlPlane { store, .. }) = &report.control_plane {
        sections.push(("Services".into(), services(plane)));
        let failure =
            (!store.backend_failure.is_empty()).then(|| row("back end", false, "failing", &store.backend_failure));
        let title = format!("Store: {} objects at version {}, in {}", store.objects, store.version, store.backend);
        sections.push((title, Vec::from_iter(failure)));
    }
    if let Some(nodes) = &report.nodes {
        let ready = nodes.iter().filter(|node| node.state == NodeState::Ready).count();
        sections.push((format!("Nodes: {ready} of {} Ready", nodes.len()), worst_few(nodes.iter().map(node))));
    }
    if let Some(workloads) = &report.workloads {
        let (full, all) = (workloads.iter().filter(|workload| !workload.short).count(), workloads.len());
        let title =
            if all == 0 { "Workloads: none".into() } else { format!("Workloads: {full} of {all} at full strength") };
        sections.push((title, worst_few(workloads.iter().map(workload))));
    }

    let verdict = tone(report.healthy).paint(if report.healthy { "healthy" } else { "degraded" });
    let mut screen =
        format!("{} is {verdict}.\n", printable(format_args!("The cluster at {} ({})", report.server, report.version)));
    let names = sections.iter().flat_map(|(_, rows)| rows).map(|row| row.name.chars().count());
    let width = names.max().unwrap_or(0).min(MAX_NAME_WIDTH);
    for (title, rows) in &sections {
        screen += &format!("{}\n", printable(title));
        for Row { name, tone, state, note } in rows {
            let gap = " ".repeat(STATE_WIDTH.saturating_sub(state.len()));
            screen += format!("  {name:width$}  {}{gap} {}", tone.paint(state), printable(note)).trim_end();
            screen += "\n";
        }
    }
    screen + &closing_words(report)
}

fn closing_words(report: &Report) -> String {
    let (forbidden, failed): (Vec<_>, Vec<_>) = report.unseen.iter().partition(|unseen| unseen.forbidden);
    let mut lines = Vec::new();
    if let Some(first) = failed.first() {
        let what = Vec::from_iter(failed.iter().map(|unseen| unseen.what)).join(", ");
        lines.push(Tone::Bad.paint(format_args!("Cannot read {what}: {}", first.why)));
    }
    if !forbidden.is_empty() {
        lines.push(format!("You may not see {}.", Vec::from_iter(forbidden.iter().map(|it| it.what)).join(", ")));
    }
    let node = report.nodes.iter().flatten().find(|node| node.state != NodeState::Ready);
    let workload = report.workloads.iter().flatten().find(|workload| workload.short);
    let workload = workload.map(|it| format!("{}/{} -n {}", it.kind.to_lowercase(), it.name, it.namespace));
    for object in node.map(|node| format!("node/{}", node.name)).into_iter().chain(workload) {
        lines.push(printable(format_args!("Ask: muster why {object}")));
    }
    if lines.is_empty() { String::new() } else { format!("{}\n", lines.join("\n")) }
}

fn services(ControlPlane { store, roles }: &ControlPlane) -> Vec<Row> {
    let own = [row("gateway", true, "serving", ""), row("store", true, "writing", &format!("at {}", store.writer))];
    let peers = store.peers.iter().map(|peer| {
        row(
            "store",
            peer.following,
            if peer.following { "following" } else { "absent" },
            &format!("at {}", peer.address),
        )
    });
    own.into_iter().chain(peers).chain(roles.iter().map(role)).collect()
}

fn role(Role { service, leader, leader_silent, standbys }: &Role) -> Row {
    let Some(host) = leader else { return row(service, false, "no leader", "") };
    let others = if standbys.is_empty() { String::new() } else { format!(", standing by on {}", standbys.join(", ")) };
    row(service, !leader_silent, if *leader_silent { "silent" } else { "leading" }, &format!("on {host}{others}"))
}

fn node(Node { name, state, cordoned, message }: &Node) -> Row {
    match state {
        NodeState::Ready if *cordoned => Row { tone: Tone::Doubtful, ..row(name, true, "Ready", "cordoned") },
        NodeState::Ready => row(name, true, "Ready", ""),
        other => row(name, false, &format!("{other:?}"), message),
    }
}

fn workload(Workload { kind, namespace, name, wanted, ready, short, stalled }: &Workload) -> Row {
    row(
        &format!("{namespace}/{name}"),
        !short,
        &format!("{ready}/{wanted}"),
        &[*kind, if *stalled { ", whose rollout is stalled" } else { "" }].concat(),
    )
}

fn worst_few(rows: impl Iterator<Item = Row>) -> Vec<Row> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| (row.tone != Tone::Bad, row.tone != Tone::Doubtful));
    if rows.len() > MAX_ROWS {
        let left_out = rows.split_off(MAX_ROWS - 1).len();
        rows.push(row(&format!("and {left_out} more"), true, "", ""));
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_node_among_a_thousand_is_shown_with_its_message_as_text() {
        let node = |number| Node {
            name: format!("n{number}"),
            state: if number == 700 { NodeState::Lost } else { NodeState::Ready },
            cordoned: false,
            message: "a\u{1b}[2J\nb".into(),
        };
        let screen = draw(&Report { nodes: Some((0..1000).map(node).collect()), ..Report::default() });
        assert!(screen.lines().count() < 24 && screen.contains("999 of 1000 Ready"), "{screen}");
        assert!(screen.contains(r"a\u{1b}[2J\nb") && screen.contains("muster why node/n700"), "{screen}");
    }
}

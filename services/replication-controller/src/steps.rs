//! The writes that users hear of, and the events that tell them.

use muster_control::{Severity, Subject};

use crate::plan::Member;

pub struct Event {
    pub subject: Subject,
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

/// A write to a pod. Events about cover go to the pods, since a large set has used up its own allowance of events.
pub enum Step {
    Create { name: String },
    Cover { name: String, lost: Subject },
    Delete { pod: Subject },
    Dismiss { pod: Subject, kept: Subject, is_overdue: bool },
    Promote { spare: Subject },
    StartMove { name: String },
    FinishMove { old: Subject, new: Subject, message: String },
    ChangeOwner,
}

pub fn subject((key, pod): Member<'_>) -> Subject {
    Subject::new("Pod", key, &pod.uid)
}

pub fn not_rebalanced(set: Subject, why: &str) -> Event {
    let message = format!("The replicas stay where they are until nodes change: {why}");
    Event { subject: set, severity: Severity::Warning, reason: "NotRebalanced", message }
}

impl Step {
    /// What to record once it has succeeded.
    pub fn events(self, set: &Subject) -> Vec<Event> {
        let event = |subject, reason, message| Event { subject, severity: Severity::Normal, reason, message };
        let created = |name: &str| event(set.clone(), "SuccessfulCreate", format!("Created pod: {name}"));
        let deleted = |pod: &Subject| event(set.clone(), "SuccessfulDelete", format!("Deleted pod: {}", pod.key.name));
        match self {
            Self::Create { name } | Self::StartMove { name } => vec![created(&name)],
            Self::Cover { name, lost } => {
                vec![created(&name), event(lost, "Covered", format!("Its node is lost. Created the spare {name}"))]
            }
            Self::Delete { pod } => vec![deleted(&pod)],
            Self::Dismiss { pod, kept, is_overdue: false } => {
                let message = format!("Available again. Deleted the spare {}", pod.key.name);
                vec![deleted(&pod), event(kept, "Returned", message)]
            }
            Self::Dismiss { pod, kept, is_overdue: true } => {
                let message =
                    format!("The lost pod did not become available again. Kept this one, deleted {}", pod.key.name);
                vec![deleted(&pod), event(kept, "ReturnTimedOut", message)]
            }
            Self::Promote { spare } => {
                vec![event(spare, "Promoted", "No longer a spare: it has no pod to cover".into())]
            }
            Self::FinishMove { old, new, message } => vec![deleted(&old), event(new, "Rebalanced", message)],
            Self::ChangeOwner => Vec::new(),
        }
    }
}

//! The objects that a store makes: the system namespaces, the first classes, and the Service `kubernetes`.

use anyhow::{Context, Result, bail};
use muster_objects::network::first_address;
use muster_objects::placement::SYSTEM_PRIORITY_CLASSES;
use muster_objects::storage::{DEFAULT_CLASS_ANNOTATION, LOCAL_PATH_CLASS, LOCAL_PATH_PROVISIONER};
use muster_objects::well_known::{
    API_PORT_NAME, API_SERVICE, DEFAULT_NAMESPACE, NAMESPACES, PRIORITY_CLASSES, SERVICES, STORAGE_CLASSES,
};
use muster_objects::{ApiError, Reason};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{CreateRequest, DeleteRequest, PatchRequest, PatchType, Target, Write};
use muster_rpc::Identity;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{Call, Writer};
use crate::backend::Backend;
use crate::claims::Pool;
use crate::journal::Failure;
use crate::state::Filter;
use crate::write::{SYSTEM_NAMESPACES, api_service, kind_of};

impl<B: Backend> Writer<B> {
    pub async fn create_system_objects(&mut self) -> Result<()> {
        let namespace = |name| create(NAMESPACES, &json!({"metadata": {"name": name}}));
        let mut writes: Vec<_> = SYSTEM_NAMESPACES.iter().map(namespace).collect();
        let class = |(name, value)| create(PRIORITY_CLASSES, &json!({"metadata": {"name": name}, "value": value}));
        writes.extend(SYSTEM_PRIORITY_CLASSES.map(class));
        let address = first_address(self.policy.ranges.cluster_ips);
        let holder = self.state().lock().ledger().holder(Pool::ClusterIps, address.to_bits()).cloned();
        match holder {
            Some(holder) if holder == api_service() => {}
            Some(holder) => bail!(
                "the Service {holder} has {address}, the first address of --service-cluster-ip-range, which is for the \
                 API: choose another range, or start with the former one and delete that Service"
            ),
            None => {
                // The range has changed, and the gateway's certificate names the new address.
                if self.has_api_service() {
                    writes.extend(removal_of_api_service());
                }
                writes.push(self.creation_of_api_service());
            }
        }
        writes.extend(self.first_storage_class());
        self.write_own(writes).await?.context("cannot create the system namespaces and the Service kubernetes")
    }

    /// Finishes what an earlier writer left of a restore, and makes the system objects.
    pub async fn prepare(&mut self) -> Result<(), Failure> {
        self.journal.settle().await?;
        self.journal.finish_restore().await?;
        self.create_system_objects().await.map_err(|error| match error.downcast_ref::<ApiError>() {
            Some(cause) if cause.is_transient() => Failure::Unavailable(cause.clone()),
            _ => Failure::Fatal(error),
        })?;
        self.do_upkeep().await.map_err(Failure::Fatal)
    }

    /// As in Kubernetes it can be deleted, so that `kubectl delete services --all` succeeds, and comes straight back.
    pub(super) async fn restore_api_service(&mut self) -> Result<()> {
        if !self.has_api_service()
            && let Err(error) = self.write_own(vec![self.creation_of_api_service()]).await?
        {
            tracing::warn!(%error, "cannot restore the Service kubernetes");
        }
        Ok(())
    }

    /// Nothing once there is any class, so that an administrator can put another in its place.
    fn first_storage_class(&self) -> Option<Write> {
        let kind = kind_of(STORAGE_CLASSES).ok()?;
        let class = json!({
            "metadata": {"name": LOCAL_PATH_CLASS, "annotations": {DEFAULT_CLASS_ANNOTATION: "true"}},
            "provisioner": LOCAL_PATH_PROVISIONER,
            "volumeBindingMode": "WaitForFirstConsumer",
            "allowVolumeExpansion": true,
        });
        let has_none = self.state().lock().select(&Filter::namespace(kind, ""), None).next().is_none();
        has_none.then(|| create(kind.resource, &class))
    }

    fn has_api_service(&self) -> bool {
        kind_of(SERVICES).is_ok_and(|kind| self.state().lock().get(kind, &api_service()).is_some())
    }

    fn creation_of_api_service(&self) -> Write {
        let service = json!({
            "metadata": {
                "namespace": DEFAULT_NAMESPACE, "name": API_SERVICE,
                "labels": {"component": "apiserver", "provider": "kubernetes"},
            },
            "spec": {
                "clusterIP": first_address(self.policy.ranges.cluster_ips),
                "ports": [{"name": API_PORT_NAME, "port": 443}],
            },
        });
        create(SERVICES, &service)
    }

    /// The inner error is a failed commit or a refusal. To find an object there already is neither.
    pub(super) async fn write_own(&mut self, writes: Vec<Write>) -> Result<Result<(), ApiError>> {
        let (reply, answers) = oneshot::channel();
        let call = Call { caller: Identity::administrator(), writes, fence: None, wants_objects: false };
        self.round((call, reply)).await?;
        Ok(answers.await?.and_then(|answers| {
            let mut refusals = answers.into_iter().filter_map(|answer| answer.result.err());
            refusals.find(|it| ![Reason::AlreadyExists, Reason::NotFound].contains(&it.reason)).map_or(Ok(()), Err)
        }))
    }
}

fn create(resource: &str, object: &Value) -> Write {
    let json = object.to_string().into();
    Operation::Create(CreateRequest { resource: resource.into(), json, ..CreateRequest::default() }).into()
}

fn removal_of_api_service() -> [Write; 2] {
    let target = Some(Target::new(SERVICES, DEFAULT_NAMESPACE, API_SERVICE));
    let (patch_type, json) = (PatchType::Merge.into(), r#"{"metadata": {"finalizers": null}}"#.into());
    [
        Operation::Patch(PatchRequest { target: target.clone(), patch_type, json, ..PatchRequest::default() }).into(),
        Operation::Delete(DeleteRequest { target, ..DeleteRequest::default() }).into(),
    ]
}

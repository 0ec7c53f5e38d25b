//! `ReplicationControllerService`. It keeps no state, so every replica serves it, leader or not.

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use muster_control::Store;
use muster_objects::well_known::{DEFAULT_NAMESPACE, REPLICATION_CONTROLLERS};
use muster_objects::{ApiError, Cause};
use muster_proto::v1::replication_controller_service_server::ReplicationControllerService;
use muster_proto::v1::{
    Collection, CreateReplicationControllerRequest, CreateReplicationControllerResponse, CreateRequest,
    DeleteReplicationControllerRequest, DeleteReplicationControllerResponse, DeleteRequest, FieldValidation,
    GetReplicationControllerRequest, GetReplicationControllerResponse, ListReplicationControllersRequest,
    ListReplicationControllersResponse, ListRequest, Object, PatchRequest, PatchType, ReplicationController,
    ScaleReplicationControllerRequest, ScaleReplicationControllerResponse, Subresource, Target,
    WatchReplicationControllersRequest, WatchReplicationControllersResponse, WatchRequest, WriteOptions,
};
use muster_rpc::Identity;
use muster_rpc::status::to_status;
use serde_json::json;
use tonic::{Request, Response, Status};

use crate::message;
use crate::set::REPLICATION_CONTROLLER;

type Answer<T> = Result<Response<T>, Status>;

pub struct Api {
    store: Store,
}

impl Api {
    pub fn new(store: Store) -> Self {
        Self { store }
    }

    /// The request's message, and a client with its caller's rights.
    fn open<T>(&self, request: Request<T>) -> Result<(Store, T), Status> {
        Ok((self.store.on_behalf_of(Identity::of(&request)?), request.into_inner()))
    }
}

fn or_default(namespace: &str) -> &str {
    if namespace.is_empty() { DEFAULT_NAMESPACE } else { namespace }
}

fn required(name: &str, field: &str) -> Status {
    to_status(ApiError::invalid(REPLICATION_CONTROLLER.kind, name, vec![Cause::required(field, "")]))
}

fn target(namespace: &str, name: &str) -> Result<Target, Status> {
    if name.is_empty() {
        return Err(required(name, "name"));
    }
    Ok(Target::new(REPLICATION_CONTROLLERS, or_default(namespace), name))
}

fn collection(namespace: String, label_selector: String) -> Option<Collection> {
    Some(Collection { namespace, label_selector, ..Collection::all(REPLICATION_CONTROLLERS) })
}

fn typed(object: Option<Object>) -> Result<ReplicationController, Status> {
    message::from_stored(object).map_err(to_status)
}

#[tonic::async_trait]
impl ReplicationControllerService for Api {
    async fn create_replication_controller(
        &self,
        request: Request<CreateReplicationControllerRequest>,
    ) -> Answer<CreateReplicationControllerResponse> {
        let (store, request) = self.open(request)?;
        let controller = request.controller.ok_or_else(|| required("", "controller"))?;
        let create = CreateRequest {
            resource: REPLICATION_CONTROLLERS.into(),
            namespace: or_default(&controller.namespace).into(),
            json: message::to_json(controller).map_err(to_status)?.into(),
            options: Some(WriteOptions {
                dry_run: request.dry_run,
                field_validation: FieldValidation::Strict.into(),
                ..WriteOptions::default()
            }),
        };
        let created = store.create(create).await.map_err(to_status)?;
        Ok(Response::new(CreateReplicationControllerResponse { controller: Some(typed(created.object)?) }))
    }

    async fn get_replication_controller(
        &self,
        request: Request<GetReplicationControllerRequest>,
    ) -> Answer<GetReplicationControllerResponse> {
        let (store, request) = self.open(request)?;
        let target = target(&request.namespace, &request.name)?;
        let object = store.get(target, Subresource::Unspecified).await.map_err(to_status)?;
        Ok(Response::new(GetReplicationControllerResponse { controller: Some(typed(Some(object))?) }))
    }

    async fn list_replication_controllers(
        &self,
        request: Request<ListReplicationControllersRequest>,
    ) -> Answer<ListReplicationControllersResponse> {
        let (store, ListReplicationControllersRequest { namespace, label_selector, limit, continue_token }) =
            self.open(request)?;
        let list = ListRequest {
            collection: collection(namespace, label_selector),
            limit,
            continue_token,
            resource_version: 0,
        };
        let page = store.list(list).await.map_err(to_status)?;
        Ok(Response::new(ListReplicationControllersResponse {
            controllers: page.objects.into_iter().map(|object| typed(Some(object))).collect::<Result<_, _>>()?,
            resource_version: page.resource_version,
            continue_token: page.continue_token,
        }))
    }

    async fn scale_replication_controller(
        &self,
        request: Request<ScaleReplicationControllerRequest>,
    ) -> Answer<ScaleReplicationControllerResponse> {
        let (store, request) = self.open(request)?;
        let target = Some(target(&request.namespace, &request.name)?);
        let replicas = request.replicas.ok_or_else(|| required(&request.name, "replicas"))?;
        // The answer is the whole controller, so this patches that and not its scale.
        let mut patch = json!({"spec": {"replicas": replicas}});
        if request.resource_version != 0 {
            patch["metadata"] = json!({"resourceVersion": request.resource_version.to_string()});
        }
        let (patch_type, json) = (PatchType::Merge.into(), patch.to_string().into());
        let scaled = store
            .patch(PatchRequest { target, patch_type, json, ..PatchRequest::default() })
            .await
            .map_err(to_status)?;
        Ok(Response::new(ScaleReplicationControllerResponse { controller: Some(typed(scaled.object)?) }))
    }

    async fn delete_replication_controller(
        &self,
        request: Request<DeleteReplicationControllerRequest>,
    ) -> Answer<DeleteReplicationControllerResponse> {
        let (store, request) = self.open(request)?;
        let target = Some(target(&request.namespace, &request.name)?);
        let delete = DeleteRequest { target, propagation: request.propagation, ..DeleteRequest::default() };
        let deleted = store.delete(delete).await.map_err(to_status)?;
        Ok(Response::new(DeleteReplicationControllerResponse { controller: Some(typed(deleted.object)?) }))
    }

    type WatchReplicationControllersStream = BoxStream<'static, Result<WatchReplicationControllersResponse, Status>>;

    async fn watch_replication_controllers(
        &self,
        request: Request<WatchReplicationControllersRequest>,
    ) -> Answer<Self::WatchReplicationControllersStream> {
        let (store, WatchReplicationControllersRequest { namespace, label_selector, after_version }) =
            self.open(request)?;
        let collection = collection(namespace, label_selector);
        let watch = WatchRequest { collection, after_version, send_initial: after_version == 0 };
        let responses = store.watch(watch).await.map_err(to_status)?.map_err(to_status);
        let events = responses.map_ok(|response| {
            stream::iter(response.events).map(|event| {
                Ok(WatchReplicationControllersResponse { r#type: event.r#type, controller: Some(typed(event.object)?) })
            })
        });
        Ok(Response::new(events.try_flatten().boxed()))
    }
}

//! Muster's gRPC messages, clients and servers, generated from `proto/` by the top-level `build.rs`.

mod codec;

/// The `muster.v1` package.
pub mod v1 {
    tonic::include_proto!("muster.v1");

    impl Target {
        pub fn new(resource: &str, namespace: &str, name: &str) -> Self {
            Self { resource: resource.into(), namespace: namespace.into(), name: name.into() }
        }
    }

    impl Collection {
        /// Every object of a resource.
        pub fn all(resource: &str) -> Self {
            Self { resource: resource.into(), ..Self::default() }
        }
    }

    impl Preconditions {
        /// Any version of this object, and not a later object of the same name.
        pub fn uid(uid: &str) -> Self {
            Self { uid: uid.into(), resource_version: 0 }
        }
    }

    impl Write {
        /// The resource that it changes.
        pub fn resource(&self) -> &str {
            match &self.operation {
                Some(write::Operation::Create(create)) => &create.resource,
                _ => self.target().map_or("", |target| &target.resource),
            }
        }

        /// The object that it changes, unless it creates one.
        pub fn target(&self) -> Option<&Target> {
            use write::Operation;
            match self.operation.as_ref()? {
                Operation::Create(_) => None,
                Operation::Update(update) => update.target.as_ref(),
                Operation::Patch(patch) => patch.target.as_ref(),
                Operation::Delete(delete) => delete.target.as_ref(),
                Operation::Bind(bind) => bind.target.as_ref(),
                Operation::SetStatus(status) => status.target.as_ref(),
                Operation::SetOwner(owner) => owner.target.as_ref(),
                Operation::Evict(evict) => evict.deletion.as_ref()?.target.as_ref(),
            }
        }

        /// The name of its operation.
        pub fn verb(&self) -> &'static str {
            use write::Operation;
            match self.operation {
                Some(Operation::Create(_)) => "create",
                Some(Operation::Update(_)) => "update",
                Some(Operation::Patch(_)) => "patch",
                Some(Operation::Delete(_)) => "delete",
                Some(Operation::Bind(_)) => "bind",
                Some(Operation::SetStatus(_)) => "set_status",
                Some(Operation::SetOwner(_)) => "set_owner",
                Some(Operation::Evict(_)) => "evict",
                None => "",
            }
        }
    }

    impl From<write::Operation> for Write {
        fn from(operation: write::Operation) -> Self {
            Self { operation: Some(operation), traceparent: String::new() }
        }
    }
}

/// The encoded descriptors of `proto/`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The most writes in one `BatchRequest`.
pub const MAX_BATCH_WRITES: usize = 500;

/// The largest message that a server takes. It is gRPC's usual limit.
pub const MAX_MESSAGE_BYTES: usize = 4 * 1024 * 1024;

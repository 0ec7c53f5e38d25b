//! Muster's gRPC messages, clients and servers, generated from `proto/` by the top-level `build.rs`.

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
        /// The resource that a write changes.
        pub fn resource(&self) -> &str {
            use write::Operation;
            let target = match &self.operation {
                Some(Operation::Create(create)) => return &create.resource,
                Some(Operation::Update(update)) => &update.target,
                Some(Operation::Patch(patch)) => &patch.target,
                Some(Operation::Delete(delete)) => &delete.target,
                Some(Operation::Bind(bind)) => &bind.target,
                Some(Operation::SetStatus(status)) => &status.target,
                Some(Operation::SetOwner(owner)) => &owner.target,
                None => &None,
            };
            target.as_ref().map_or("", |target| &target.resource)
        }
    }

    impl From<write::Operation> for Write {
        fn from(operation: write::Operation) -> Self {
            Self { operation: Some(operation) }
        }
    }
}

/// The encoded descriptors of `proto/`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The most writes in one `BatchRequest`.
pub const MAX_BATCH_WRITES: usize = 500;

/// The largest message that a server takes. It is gRPC's usual limit.
pub const MAX_MESSAGE_BYTES: usize = 4 * 1024 * 1024;

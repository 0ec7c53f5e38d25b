//! gRPC clients for etcd and the Container Runtime Interface, generated from their own protos.

#![allow(clippy::all, reason = "the names and shapes are other projects'")]

/// The Container Runtime Interface, `runtime.v1`.
pub mod cri {
    tonic::include_proto!("runtime.v1");
}

/// etcd's v3 API.
pub mod etcd {
    pub mod authpb {
        tonic::include_proto!("authpb");
    }
    pub mod etcdserverpb {
        tonic::include_proto!("etcdserverpb");
    }
    pub mod mvccpb {
        tonic::include_proto!("mvccpb");
    }
}

//! gRPC clients for etcd, the Container Runtime Interface and device plugins.

#![allow(clippy::all, reason = "the names and shapes are other projects'")]

/// The Container Runtime Interface, `runtime.v1`.
pub mod cri {
    tonic::include_proto!("runtime.v1");
}

/// Kubernetes' device plugin protocol, with its servers.
pub mod device_plugin {
    tonic::include_proto!("v1beta1");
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

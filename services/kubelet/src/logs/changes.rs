//! Waits for logs to grow. All waiters share one inotify instance, since a user may have only 128.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::support::{awaitable, lock};

/// How often a waiter looks for itself when the kernel has no watch to spare.
const FALLBACK_PERIOD: Duration = Duration::from_millis(500);

/// It takes nothing from the kernel until it is first used.
#[derive(Clone, Default)]
pub struct Changes(Arc<OnceLock<Option<Arc<Inotify>>>>);

struct Inotify {
    descriptor: AsyncFd<OwnedFd>,
    /// By watch. Dropping a sender wakes its waiters.
    waiters: Mutex<HashMap<i32, watch::Sender<()>>>,
}

impl Changes {
    /// Resolves at the first change beside `file` after this call, or sooner.
    pub fn after_now(&self, file: &Path) -> impl Future<Output = ()> + Send + use<> {
        let inotify = self.0.get_or_init(|| Inotify::start().ok());
        let receiver = inotify.as_ref().zip(file.parent()).and_then(|(inotify, folder)| inotify.watch(folder).ok());
        async move {
            match receiver {
                Some(mut receiver) => drop(receiver.changed().await),
                None => tokio::time::sleep(FALLBACK_PERIOD).await,
            }
        }
    }
}

impl Inotify {
    fn start() -> io::Result<Arc<Self>> {
        let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let inotify = Arc::new(Self { descriptor: awaitable(descriptor)?, waiters: Mutex::default() });
        tokio::spawn(inotify.clone().deliver());
        Ok(inotify)
    }

    /// A watch fires once, so that a chatty container costs nothing while nobody waits for it.
    fn watch(&self, folder: &Path) -> io::Result<watch::Receiver<()>> {
        let id = inotify::add_watch(
            &self.descriptor,
            folder,
            WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::ONESHOT,
        )?;
        Ok(lock(&self.waiters).entry(id).or_insert_with(|| watch::Sender::new(())).subscribe())
    }

    async fn deliver(self: Arc<Self>) {
        while let Ok(mut ready) = self.descriptor.readable().await {
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut events = inotify::Reader::new(&self.descriptor, &mut buffer);
            while let Ok(event) = events.next() {
                let mut waiters = lock(&self.waiters);
                waiters.remove(&event.wd());
                if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                    waiters.clear();
                }
            }
            ready.clear_ready();
        }
    }
}

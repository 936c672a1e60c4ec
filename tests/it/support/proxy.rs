//! A TCP relay on loopback whose connections can be cut.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub struct Proxy {
    pub address: SocketAddr,
    /// Every change cuts the connections of the moment.
    is_open: watch::Sender<bool>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(target: &str) -> Self {
        Self::on("127.0.0.1:0", target).await
    }

    pub async fn on(address: &str, target: &str) -> Self {
        let (listener, target) = (TcpListener::bind(address).await.unwrap(), target.to_owned());
        let (address, is_open) = (listener.local_addr().unwrap(), watch::Sender::new(true));
        let gate = is_open.clone();
        let task = tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let (mut gate, target) = (gate.subscribe(), target.clone());
                tokio::spawn(async move {
                    let is_open = *gate.borrow();
                    if is_open && let Ok(mut far) = TcpStream::connect(target).await {
                        _ = (near.set_nodelay(true), far.set_nodelay(true));
                        tokio::select! {
                            _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                            _ = gate.changed() => {}
                        }
                    }
                });
            }
        });
        Self { address, is_open, _task: AbortOnDropHandle::new(task) }
    }

    /// Cuts every connection. With `then_accept`, new ones go through.
    pub fn cut(&self, then_accept: bool) {
        self.is_open.send_replace(then_accept);
    }
}

//! A loopback relay to a test's server that can hold its replies back or delay them.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::server::Server;

pub struct Relay {
    pub url: String,
    holding: watch::Sender<bool>,
    delay: watch::Sender<Duration>,
}

impl Relay {
    /// It ends with the test's runtime.
    pub async fn to(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let (port, (holding, held)) = (server.port(), watch::channel(false));
        let (delay, delayed) = watch::channel(Duration::ZERO);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                let (mut requests, mut to_client) = client.into_split();
                let (mut replies, mut to_server) = server.into_split();
                tokio::spawn(async move { tokio::io::copy(&mut requests, &mut to_server).await });
                let (mut held, delayed) = (held.clone(), delayed.clone());
                tokio::spawn(async move {
                    let mut buffer = [0; 4096];
                    while let Ok(count @ 1..) = replies.read(&mut buffer).await
                        && held.wait_for(|held| !held).await.is_ok()
                    {
                        let delay = *delayed.borrow();
                        tokio::time::sleep(delay).await;
                        if to_client.write_all(&buffer[..count]).await.is_err() {
                            break;
                        }
                    }
                });
            }
        });
        Self { url, holding, delay }
    }

    pub fn delay_replies(&self, delay: Duration) {
        self.delay.send_replace(delay);
    }

    pub fn hold_replies(&self, hold: bool) {
        self.holding.send_replace(hold);
    }
}

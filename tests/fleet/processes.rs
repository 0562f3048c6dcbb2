//! Several nodes share one quota.

use std::env;
use std::process::{Command, Stdio};

use dripgate::ManualClock;
use dripgate::fleet::FleetLimiter;

use crate::server::{Server, patient};
use crate::support::*;

#[tokio::test]
async fn a_nodes_own_clock_does_not_matter() {
    let (server, ahead) = (Server::start(), ManualClock::new());
    ahead.set(secs(7_200));
    let nodes = [
        node(&server.store().await, slow(10)).build(),
        node(&server.store().await, slow(10)).clock(ahead).build(),
    ];
    for sent in 0..40 {
        assert_eq!(nodes[sent % 2].check("a").await.is_allowed(), sent < 10);
    }
}

/// Runs itself three more times, and those runs are the nodes.
#[tokio::test]
async fn three_processes_admit_exactly_the_burst() {
    const URL: &str = "DRIPGATE_TEST_NODE_URL";
    if let Ok(url) = env::var(URL) {
        let limiter =
            FleetLimiter::new(&patient().connect(&url).await.unwrap(), "test", slow(3_000));
        // The three start together, once each has taken a token here.
        assert!(limiter.check_with("start", slow(3), 1).await.is_allowed());
        while limiter.claim("start", 1).with_quota(slow(3)).peek().await.is_allowed() {}
        return println!("admitted={}=", flood(&limiter, "a", 16, 125).await);
    }
    let server = Server::start();
    let nodes = [(); 3].map(|()| {
        let mut node = Command::new(env::current_exe().unwrap());
        node.args(["--exact", "processes::three_processes_admit_exactly_the_burst", "--nocapture"]);
        node.env(URL, server.url()).stdout(Stdio::piped()).spawn().unwrap()
    });
    let admitted = nodes.map(|node| {
        let output = String::from_utf8(node.wait_with_output().unwrap().stdout).unwrap();
        let count = output.split("admitted=").nth(1).and_then(|rest| rest.split('=').next());
        count.expect(&output).parse::<u64>().unwrap()
    });
    assert_eq!(admitted.iter().sum::<u64>(), 3_000, "{admitted:?}");
}

//! Three primaries.

use dripgate::fleet::redis::cluster::ClusterClient;
use dripgate::fleet::{FleetLimiter, Store};

use crate::server::{Server, free_port, patient};
use crate::support::*;

const KEY: &str = "dripgate:test:a";

struct Cluster {
    nodes: [Server; 3],
    store: Store,
    limiter: FleetLimiter,
}

impl Cluster {
    async fn start() -> Self {
        let config = |_| format!("cluster-enabled yes\ncluster-port {}", free_port());
        let nodes = [(); 3].map(|()| Server::with_config(config));
        let ranges = [["0", "5460"], ["5461", "10922"], ["10923", "16383"]];
        for (index, (node, [first, last])) in nodes.iter().zip(ranges).enumerate() {
            node.run::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            node.run::<()>(&["CLUSTER", "ADDSLOTSRANGE", first, last]);
            let [_, bus]: [String; 2] = node.run(&["CONFIG", "GET", "cluster-port"]);
            for earlier in &nodes[..index] {
                earlier.run::<()>(&[
                    "CLUSTER",
                    "MEET",
                    "127.0.0.1",
                    &node.port().to_string(),
                    &bus,
                ]);
            }
        }
        let is_ready =
            |node: &Server| node.run::<String>(&["CLUSTER", "INFO"]).contains("state:ok");
        until("the cluster forms", || nodes.iter().all(is_ready)).await;
        let store = patient().cluster(ClusterClient::builder([nodes[0].url()])).await.unwrap();
        Self { limiter: node(&store, slow(5)).build(), nodes, store }
    }

    fn slot(&self) -> usize {
        self.nodes[0].run(&["CLUSTER", "KEYSLOT", KEY])
    }

    /// The index of the node that [`KEY`] starts on.
    fn owner(&self) -> usize {
        [5461, 10923].iter().filter(|&&first| self.slot() >= first).count()
    }
}

#[tokio::test]
async fn keys_spread_over_the_nodes_whatever_braces_they_have() {
    let Cluster { nodes, store, limiter } = Cluster::start().await;
    for remaining in [4, 3] {
        for key in 0..90 {
            assert_allowed(limiter.check(&format!("{{tag}}{key}")).await, remaining);
        }
        nodes.iter().for_each(|node| node.run(&["SCRIPT", "FLUSH"]));
    }
    assert!(nodes.iter().all(|node| node.run::<u64>(&["DBSIZE"]) >= 15));
    assert_eq!(store.stats().errors, 0);

    for node in &nodes {
        let error = patient().connect(&node.url()).await.unwrap_err();
        assert!(error.is_config() && error.to_string().contains("cluster"), "{error}");
    }
}

#[tokio::test]
async fn a_bucket_follows_its_slot_to_another_node() {
    let cluster = Cluster::start().await;
    let (from, to) = (&cluster.nodes[cluster.owner()], &cluster.nodes[(cluster.owner() + 1) % 3]);
    let [from_id, to_id] = [from, to].map(|node| node.run::<String>(&["CLUSTER", "MYID"]));
    let slot = cluster.slot().to_string();
    assert_allowed(cluster.limiter.check("a").await, 4);

    to.run::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from_id]);
    from.run::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &to_id]);
    assert_allowed(cluster.limiter.check("a").await, 3);
    from.run::<()>(&["MIGRATE", "127.0.0.1", &to.port().to_string(), KEY, "0", "30000"]);
    to.run::<()>(&["SCRIPT", "FLUSH"]);
    assert_allowed(cluster.limiter.check("a").await, 2);
    for node in [to, from] {
        node.run::<()>(&["CLUSTER", "SETSLOT", &slot, "NODE", &to_id]);
    }
    assert_allowed(cluster.limiter.check("a").await, 1);
    assert_eq!(cluster.store.stats().errors, 0);
}

#[tokio::test]
async fn a_call_is_not_sent_again_after_its_connection_drops() {
    let cluster = Cluster::start().await;
    let owner = &cluster.nodes[cluster.owner()];
    assert_allowed(cluster.limiter.check("a").await, 4);

    owner.run::<()>(&["CLIENT", "PAUSE", "60000", "WRITE"]);
    let (decision, ()) = tokio::join!(cluster.limiter.check("a"), async {
        let has_arrived = || owner.run::<String>(&["INFO"]).contains("\nblocked_clients:1");
        until("the call arrives", has_arrived).await;
        owner.run::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
        owner.run::<()>(&["CLIENT", "UNPAUSE"]);
    });
    assert!(decision.is_fallback());
    until("the node asks again", || cluster.store.is_available()).await;
    assert_allowed(cluster.limiter.check("a").await, 3);
}

#[tokio::test]
async fn a_frozen_node_is_one_outage_although_the_others_answer() {
    let cluster = Cluster::start().await;
    let [owner, other] = [0, 1].map(|next| &cluster.nodes[(cluster.owner() + next) % 3]);
    let seed = ClusterClient::builder([other.url()]);
    let store = Store::builder().timeout(TIMEOUT).cluster(seed).await.unwrap();
    let limiter = node(&store, slow(5)).build();

    owner.freeze();
    assert!(limiter.check("a").await.is_fallback());
    // Long enough for a probe, which another node would pass.
    tokio::time::sleep(TIMEOUT).await;
    assert!(!store.is_available());
    owner.thaw();
    until("the node asks again", || store.is_available()).await;
    assert_allowed(limiter.check("a").await, 3);
}

#[tokio::test]
async fn a_node_can_start_offline_while_a_primary_is_down() {
    let Cluster { mut nodes, .. } = Cluster::start().await;
    nodes[2].kill();
    let store = patient().start_offline(true).cluster(ClusterClient::builder([nodes[0].url()]));
    assert!(!store.await.unwrap().is_available());
}

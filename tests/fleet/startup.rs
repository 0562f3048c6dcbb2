//! Connecting: wrong settings, TLS and Sentinel.

use std::process::Command;

use dripgate::fleet::redis::sentinel::{SentinelClient, SentinelServerType};
use dripgate::fleet::redis::{self, Client, TlsCertificates};
use dripgate::fleet::{FleetError, Store};

use crate::server::{Server, free_port, patient};
use crate::support::*;

const SECRET: &str = "hunter2";

#[track_caller]
fn assert_config_error(result: Result<Store, FleetError>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.is_config() && error.to_string().contains(words), "{error}");
    assert!(!format!("{error} {error:?}").contains(SECRET), "{error:?}");
}

#[tokio::test]
async fn a_bad_url_is_an_error_that_hides_the_password() {
    for url in [
        "",
        "127.0.0.1:1:hunter2",
        "http://:hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@127.0.0.1/first",
        "redis://user:hunter2/x@127.0.0.1",
    ] {
        assert_config_error(patient().start_offline(true).connect(url).await, "redis://[[user]");
    }
}

#[tokio::test]
async fn a_wrong_password_is_an_error_that_hides_it() {
    let server = Server::with_config(|_| "requirepass right".into());
    let url = |login: &str, rest: &str| format!("redis://{login}127.0.0.1:{}{rest}", server.port());
    for url in [url(":hunter2@", ""), url("me:hunter2@", "?protocol=resp3"), url("", "")] {
        assert_config_error(patient().start_offline(true).connect(&url).await, "password");
    }
    // As it comes from a file.
    for rest in ["/3\r\n", "?protocol=resp3 "] {
        let store = patient().connect(&format!(" {}", url(":right@", rest))).await.unwrap();
        assert_allowed(node(&store, slow(5)).build().check("a").await, 4);
        assert!(!format!("{store:?}").contains("right"));
    }
}

#[tokio::test]
async fn the_documented_permissions_are_enough_and_each_is_needed() {
    let server = Server::start();
    let needed = ["+eval", "+evalsha", "+get", "+set", "+del", "+time", "~dripgate:*"];
    let url = format!("redis://proxy:{SECRET}@127.0.0.1:{}", server.port());
    let connect = async |without: &str| {
        let mut rules = vec!["ACL", "SETUSER", "proxy", "reset", "on", ">hunter2"];
        rules.extend(needed.iter().filter(|&&rule| rule != without));
        server.run::<()>(&rules);
        patient().start_offline(true).connect(&url).await
    };
    for rule in needed {
        println!("without {rule}");
        assert_config_error(connect(rule).await, "permission");
    }
    let limiter = node(&connect("").await.unwrap(), slow(5)).build();
    assert_allowed(limiter.check("a").await, 4);
    limiter.reset("a").await.unwrap();
}

#[tokio::test]
async fn a_timeout_of_zero_is_an_error() {
    let server = Server::start();
    assert_config_error(Store::builder().timeout(secs(0)).connect(&server.url()).await, "timeout");
}

#[tokio::test]
async fn a_node_may_choose_to_start_during_an_outage() {
    let mut server = Server::start();
    server.kill();
    assert!(!patient().connect(&server.url()).await.unwrap_err().is_config());

    let store = patient().start_offline(true).connect(&server.url()).await.unwrap();
    let limiter = node(&store, slow(5)).build();
    assert!(limiter.check("a").await.is_fallback());
    server.restart();
    until("the node asks", || store.is_available()).await;
    assert_allowed(limiter.check("a").await, 4);
}

#[tokio::test]
async fn tls_works_with_no_crypto_provider_installed_and_checks_the_certificate() {
    let dir = tempfile::tempdir().unwrap();
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
        -keyout key.pem -out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1 \
        -addext basicConstraints=critical,CA:FALSE";
    let made = Command::new("openssl").args(arguments.split(' ')).current_dir(&dir).output();
    assert!(made.expect("this test needs openssl").status.success());
    let (cert, key) = (dir.path().join("cert.pem"), dir.path().join("key.pem"));
    let server = Server::with_config(|_| {
        let files = format!("tls-cert-file {cert:?}\ntls-key-file {key:?}");
        format!("tls-port {}\ntls-auth-clients no\n{files}", free_port())
    });
    let [_, port]: [String; 2] = server.run(&["CONFIG", "GET", "tls-port"]);
    let url = format!("rediss://127.0.0.1:{port}");

    let unknown = patient().connect(&url).await.unwrap_err();
    assert!(unknown.to_string().contains("certificate"), "{unknown}");

    let roots = TlsCertificates { client_tls: None, root_cert: std::fs::read(cert).ok() };
    let store = patient().client(Client::build_with_tls(url, roots).unwrap()).await.unwrap();
    assert_allowed(node(&store, slow(5)).build().check("a").await, 4);
}

#[tokio::test]
async fn sentinel_leads_to_the_new_primary_and_its_buckets() {
    let mut primary = Server::with_config(|_| "repl-diskless-sync-delay 0".into());
    let replica = Server::with_config(|_| format!("replicaof 127.0.0.1 {}", primary.port()));
    let is_linked = || replica.run::<String>(&["INFO"]).contains("master_link_status:up");
    until("the replica is linked", is_linked).await;
    let sentinel =
        Server::sentinel(&format!("sentinel monitor main 127.0.0.1 {} 1", primary.port()));
    let kind = SentinelServerType::Master;
    let sentinels = SentinelClient::build(vec![sentinel.url()], "main", None, kind).unwrap();
    let store = patient().sentinel(sentinels).await.unwrap();
    let limiter = node(&store, slow(5)).build();

    assert_allowed(limiter.check_n("a", 2).await, 3);
    until("the bucket is copied", || replica.run(&["EXISTS", "dripgate:test:a"])).await;
    let mut admin = Client::open(sentinel.url()).unwrap();
    let mut fail_over = || redis::cmd("SENTINEL").arg(&["FAILOVER", "main"]).exec(&mut admin);
    until("a failover starts", || fail_over().is_ok()).await;
    primary.kill();

    assert!(limiter.check("a").await.is_fallback());
    until("the node finds the new primary", || store.is_available()).await;
    assert_allowed(limiter.check("a").await, 2);
}

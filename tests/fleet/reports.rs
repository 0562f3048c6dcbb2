//! What the logs and the metrics say.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use crate::server::Server;
use crate::support::*;

static LINES: Mutex<Vec<(ThreadId, String)>> = Mutex::new(Vec::new());

struct Log;

impl log::Log for Log {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("dripgate")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            let line = format!("{} {}", record.level(), record.args());
            LINES.lock().unwrap().push((thread::current().id(), line));
        }
    }

    fn flush(&self) {}
}

#[tokio::test]
async fn the_log_has_a_line_for_each_event_and_none_for_each_request() {
    log::set_logger(&Log).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    let mut server = Server::start();
    let store = server.store().await;
    let limiter = node(&store, slow(5)).build();
    server.run::<()>(&["SET", "dripgate:test:secret", "other"]);
    for _ in 0..2 {
        for _ in 0..20 {
            assert!(limiter.check("secret").await.is_fallback());
        }
        server.restart();
        let _ = limiter.check("secret").await;
        until("the node asks again", || store.is_available()).await;
        server.run::<()>(&["SET", "dripgate:test:secret", "other"]);
    }

    let lines = LINES.lock().unwrap().clone();
    let ours = lines.iter().filter(|(thread, _)| *thread == thread::current().id());
    let ours: Vec<_> = ours.map(|(_, line)| line).collect();
    let outage = ["WARN the outage policy decides", "INFO Redis answers again"];
    let expected = [&["ERROR a key under dripgate:test: failed"][..], &outage, &outage].concat();
    assert_eq!(ours.len(), expected.len(), "{ours:#?}");
    for (line, start) in ours.into_iter().zip(expected) {
        assert!(line.starts_with(start) && !line.contains("secret"), "{line}");
    }
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn the_counters_reach_the_metrics_recorder() {
    use std::collections::BTreeMap;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};

    #[derive(Default)]
    struct Counts(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

    impl metrics::Recorder for Counts {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

        fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
            Counter::from_arc(self.0.lock().unwrap().entry(key.name().into()).or_default().clone())
        }

        fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
            Gauge::noop()
        }

        fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
            Histogram::noop()
        }
    }

    let (mut server, counts) = (Server::start(), Counts::default());
    let _recording = metrics::set_default_local_recorder(&counts);
    let limiter = node(&server.store().await, slow(9)).build();
    assert_eq!(flood(&limiter, "a", 1, 2).await, 2);
    server.kill();
    for _ in 0..4 {
        assert!(limiter.check("a").await.is_fallback());
    }
    for (name, count) in [("calls", 3), ("errors", 1), ("outages", 1), ("fallbacks", 4)] {
        let name = format!("dripgate_fleet_{name}_total");
        assert_eq!(counts.0.lock().unwrap()[&name].load(Relaxed), count, "{name}");
    }
}

//! Keys that are all inserted first and then drawn at random.

use crate::harness::contenders::{ALL, GOVERNOR, GOVERNOR_AHASH, Plan, build, fill};
use crate::harness::keys::{Key, Spread, draw, ipv4, ipv6, scatter, text};
use crate::race::{DRAWN, race};
use crate::table::{Table, threads_label};

struct Traffic<K> {
    label: String,
    key: fn(u64) -> K,
    keys: u64,
    spread: Spread,
    plan: Plan,
}

impl<K: Key> Traffic<K> {
    fn new(label: &str, key: fn(u64) -> K, keys: u64) -> Self {
        let count = match keys {
            1_000_000.. => format!("{}M", keys / 1_000_000),
            1_000.. => format!("{}k", keys / 1_000),
            _ => keys.to_string(),
        };
        Self {
            label: format!("{count} {label}"),
            key,
            keys,
            spread: Spread::Uniform,
            plan: Plan::ROOMY,
        }
    }

    /// Adds a row for each number of threads.
    fn run(&self, table: &mut Table, threads: &[usize]) {
        let (plan, share) = (self.plan, f64::from(self.plan != Plan::ONCE));
        let contenders = ALL.map(|name| build(name, plan, self.keys as usize));
        contenders.iter().for_each(|contender| fill(contender, self.key, self.keys));
        let most = threads.iter().copied().max().unwrap();
        let requests: Vec<_> = (0..most as u64)
            .map(|seed| draw(self.key, self.keys, self.spread, DRAWN, seed))
            .collect();
        for &threads in threads {
            let label = format!("{}, {}", self.label, threads_label(threads));
            table.row(&label, race(&contenders, &requests[..threads], share));
        }
    }
}

fn table(title: &str, rows: impl FnOnce(&mut Table)) -> Table {
    let mut table = Table::new(title, "wall ns a decision", &ALL);
    rows(&mut table);
    table
}

pub fn grid() {
    let table = table("The grid: every request admitted", |table| {
        for keys in [1_000, 100_000, 1_000_000] {
            Traffic::new("IPv4", ipv4, keys).run(table, &[1, 2]);
        }
        for keys in [1_000, 100_000, 1_000_000] {
            Traffic::new("32-byte strings", text::<32>, keys).run(table, &[1, 2]);
        }
    });
    table.speed_against(GOVERNOR);
    table.speed_against(GOVERNOR_AHASH);
}

pub fn other_traffic() {
    table("Other keys and traffic", |table| {
        Traffic::new("u64", scatter, 30_000).run(table, &[1, 2, 8]);
        Traffic::new("IPv6", ipv6, 300_000).run(table, &[1, 2]);
        Traffic::new("200-byte strings", text::<200>, 30_000).run(table, &[1]);
        Traffic { spread: Spread::Zipf, ..Traffic::new("IPv4, Zipf", ipv4, 500_000) }
            .run(table, &[1, 2, 8]);
        Traffic { plan: Plan::ONCE, ..Traffic::new("IPv4, refused", ipv4, 30_000) }
            .run(table, &[1, 2]);
        for keys in [30_000, 300_000] {
            Traffic { plan: Plan::QUICK, ..Traffic::new("IPv4, idle in between", ipv4, keys) }
                .run(table, &[1]);
        }
    })
    .speed_against(GOVERNOR);
}

pub fn large() {
    table("Ten million keys", |table| Traffic::new("IPv4", ipv4, 10_000_000).run(table, &[1, 2]))
        .speed_against(GOVERNOR);
}

pub fn hot_key() {
    table("One key", |table| {
        Traffic { plan: Plan::ONCE, ..Traffic::new("IPv4, refused", ipv4, 1) }.run(table, &[1, 2]);
        Traffic::new("IPv4, admitted", ipv4, 1).run(table, &[1, 2]);
    });
}

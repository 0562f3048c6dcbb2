//! Markdown tables of timings.

/// A table that prints each row as it comes, and remembers them for the ratios.
pub struct Table {
    columns: Vec<&'static str>,
    rows: Vec<Vec<f64>>,
    decimals: usize,
}

impl Table {
    pub fn new(title: &str, corner: &str, columns: &[&'static str]) -> Self {
        println!("\n### {title}\n\n| {corner} | {} |", columns.join(" | "));
        println!("| --- |{}", " ---: |".repeat(columns.len()));
        Self { columns: columns.to_vec(), rows: Vec::new(), decimals: 1 }
    }

    pub fn with_decimals(self, decimals: usize) -> Self {
        Self { decimals, ..self }
    }

    pub fn row(&mut self, label: &str, values: Vec<f64>) {
        print_row(label, values.iter().map(|value| format!("{value:.*}", self.decimals)));
        self.rows.push(values);
    }

    /// Prints how many times as fast as `peer` each column is, as a geometric mean over the rows.
    pub fn speed_against(&self, peer: &str) {
        let peer_column = self.columns.iter().position(|&name| name == peer).unwrap();
        let ratios = (0..self.columns.len()).map(|column| {
            let logs: f64 = self.rows.iter().map(|row| (row[peer_column] / row[column]).ln()).sum();
            format!("**{:.2}x**", (logs / self.rows.len() as f64).exp())
        });
        print_row(&format!("**speed against {peer}**"), ratios);
    }
}

fn print_row(label: &str, cells: impl Iterator<Item = String>) {
    println!("| {label} | {} |", cells.collect::<Vec<_>>().join(" | "));
}

/// `1 thread`, `2 threads`.
pub fn threads_label(threads: usize) -> String {
    format!("{threads} thread{}", if threads == 1 { "" } else { "s" })
}

//! The README's chart.

use crate::contenders::Contender;
use crate::report::{CPU, P99, RATE, RSS, Results, number};

const PANELS: [(&str, &str, &str); 6] = [
    ("single", RATE, "Drain, 1 per transaction (events/s)"),
    ("batch", RATE, "Drain, 100 per transaction (events/s)"),
    ("backfill", RATE, "Backfill (events/s)"),
    ("latency", P99, "Insert to consumer, p99 (ms)"),
    ("single", CPU, "CPU per event (µs)"),
    ("single", RSS, "Memory (MiB)"),
];
const BARS: [(Contender, &str); 2] =
    [(Contender::Walpost, "#1a7f64"), (Contender::Debezium, "#9aa0a6")];

pub fn draw(all: &[Results]) -> String {
    let mut svg = r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 190" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="900" height="190" rx="6" fill="#fff"/>
"##.to_owned();
    for (place, (case, figure, title)) in PANELS.into_iter().enumerate() {
        let results = all.iter().find(|results| results.case.name == case);
        let medians = BARS.map(|(contender, _)| {
            results
                .and_then(|results| results.spread(contender, figure))
                .unwrap_or_else(|| panic!("the chart needs {case}"))[1]
        });
        let (x, y) = (15 + place % 3 * 297, 26 + place / 3 * 88);
        svg += &format!("<text x=\"{x}\" y=\"{y}\" font-weight=\"bold\">{title}</text>\n");
        for (row, ((contender, colour), median)) in BARS.into_iter().zip(medians).enumerate() {
            let (top, width) = (y + 10 + row * 24, 145.0 * median / medians[0].max(medians[1]));
            let (left, baseline) = (x + 72, top + 14);
            svg += &format!(
                "<text x=\"{x}\" y=\"{baseline}\">{}</text><rect x=\"{left}\" y=\"{top}\" width=\"{width:.1}\" height=\"18\" \
                 fill=\"{colour}\"/><text x=\"{:.0}\" y=\"{baseline}\">{}</text>\n",
                contender.name(),
                left as f64 + width + 5.0,
                number(median),
            );
        }
    }
    svg + "</svg>\n"
}

//! Each figure's median and range over the rounds, and the ratios of the medians.

use crate::cases::Case;
use crate::contenders::Contender;

pub const RATE: &str = "events/s";
pub const CPU: &str = "relay CPU per event, µs";
pub const RSS: &str = "peak RSS, MiB";
pub const P99: &str = "p99, ms";

#[derive(Clone, Copy)]
pub struct Figure {
    name: &'static str,
    value: f64,
}

impl Figure {
    pub fn new(name: &'static str, value: f64) -> Figure {
        Figure { name, value }
    }
}

/// With three digits that count.
pub fn number(value: f64) -> String {
    match value {
        1e5.. => format!("{:.0},000", value / 1e3),
        1e3.. => format!(
            "{},{:03}",
            (value / 10.0).round() as u64 / 100,
            (value / 10.0).round() as u64 % 100 * 10
        ),
        1e2.. => format!("{value:.0}"),
        1e1.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

pub struct Results {
    pub case: Case,
    contenders: Vec<Contender>,
    figures: Vec<(Contender, Figure)>,
}

impl Results {
    pub fn new(case: &Case, contenders: &[Contender]) -> Results {
        Results { case: case.clone(), contenders: contenders.to_vec(), figures: Vec::new() }
    }

    pub fn add(&mut self, contender: Contender, figures: Vec<Figure>) {
        self.figures.extend(figures.into_iter().map(|figure| (contender, figure)));
    }

    /// The least, the median and the most.
    pub fn spread(&self, contender: Contender, name: &str) -> Option<[f64; 3]> {
        let own = self
            .figures
            .iter()
            .filter(|(whose, figure)| *whose == contender && figure.name == name);
        let mut values: Vec<f64> = own.map(|(_, figure)| figure.value).collect();
        values.sort_by(f64::total_cmp);
        Some([0, values.len() / 2, values.len().checked_sub(1)?].map(|at| values[at]))
    }

    pub fn print(&self) {
        println!("\n{}: {}", self.case.name, self.case.about);
        println!(
            "  {:28}{}",
            "",
            self.contenders.iter().map(|c| format!("{:40}", c.name())).collect::<String>()
        );
        let mut names: Vec<&str> = Vec::new();
        for (_, Figure { name, .. }) in &self.figures {
            if names.contains(name) {
                continue;
            }
            names.push(name);
            let subject =
                self.spread(self.contenders[0], name).map_or(f64::NAN, |spread| spread[1]);
            let cell = |(at, contender): (usize, &Contender)| {
                let Some([least, median, most]) = self.spread(*contender, name) else {
                    return " ".repeat(40);
                };
                let ratio = match subject / median {
                    _ if at == 0 => String::new(),
                    ratio @ 0.5.. => format!("x{ratio:.2}"),
                    ratio => format!("1/{:.1}", 1.0 / ratio),
                };
                format!(
                    "{:40}",
                    format!("{} ({}–{}) {ratio}", number(median), number(least), number(most))
                )
            };
            println!(
                "  {name:28}{}",
                self.contenders.iter().enumerate().map(cell).collect::<String>().trim_end()
            );
        }
    }
}

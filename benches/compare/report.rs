//! Prints each figure's median and range, and the ratio of the medians.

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

fn number(value: f64) -> String {
    let decimals = if value >= 100.0 {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}

/// `results` holds each contender's rounds, walpost's first.
pub fn print(results: &[Vec<Vec<Figure>>]) {
    println!("  {:30}{:28}{:28}ratio", "", "walpost", "Debezium");
    for (at, figure) in results[0][0].iter().enumerate() {
        let mut medians = Vec::new();
        print!("  {:30}", figure.name);
        for rounds in results {
            let mut values: Vec<f64> = rounds.iter().map(|figures| figures[at].value).collect();
            values.sort_by(f64::total_cmp);
            let [least, median, most] =
                [0, values.len() / 2, values.len() - 1].map(|at| values[at]);
            print!("{:28}", format!("{} ({}-{})", number(median), number(least), number(most)));
            medians.push(median);
        }
        match medians[..] {
            [ours, theirs] if ours >= theirs => println!("{:.1} times", ours / theirs),
            [ours, theirs] => println!("1/{:.1}", theirs / ours),
            _ => println!(),
        }
    }
}
